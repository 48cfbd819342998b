"""A program that is all ours, as a list of kernels to run on arrays."""

from collections import defaultdict
from collections.abc import Sequence

from strew.backends.shared import actions
from strew.backends.shared.compiler import Compiler
from strew.ir.expr import Buffer, Expr, Value
from strew.ir.host import Env
from strew.ir.program import Program
from strew.passes.fusion import Fused, fuse
from strew.runtime.steps import Binding, Chain, KernelStep, last_uses, symbols_of


class Routine:
    """`run` takes an Env with the inputs and the values of their symbols, and gives the outputs."""

    def __init__(
        self, program: Program, compiler: Compiler, donated: frozenset[Buffer] = frozenset()
    ) -> None:
        """The last kernel may overwrite the `donated` inputs."""
        partition = fuse(program, can_delegate=lambda _: False)
        kernels = [step for step in partition.steps if isinstance(step, Fused)]
        self._outputs = [partition.resolve(output) for output in program.outputs]
        made = {fused.out for fused in kernels}
        revealed: dict[Value, dict[Expr, Binding]] = defaultdict(dict)
        for symbol in (symbol for fused in kernels for symbol in symbols_of(fused)):
            source = partition.resolve(symbol.payload[0])
            revealed[source][symbol] = symbol, source, symbol.payload[1]
        self.run = Chain(self._outputs, made, compiler.machine.copy_of)
        self._steps: list[KernelStep] = []
        deaths = last_uses([[fused.out, *fused.reads] for fused in kernels], made, self._outputs)
        for fused, dead in zip(kernels, deaths, strict=True):
            spare = frozenset(buffer for buffer in fused.reads if buffer in dead)
            spare |= donated if fused is kernels[-1] else frozenset()
            step = KernelStep(fused, program, compiler, spare=spare, requires=fused.requires)
            self._steps.append(step)
            self.run.links.append((step, list(revealed[fused.out].values()), dead))

    def replay(self, symbols: Env, inputs: Sequence[Buffer]) -> actions.Replay | None:
        """A faster way to repeat a run that succeeded, if there is one."""
        if self.run.copied or any(bindings for _, bindings, _ in self.run.links):
            return None
        bound = (action for step in self._steps for action in step.bind(symbols))
        return actions.replay(bound, inputs, self._outputs)
