"""A program that is all ours, as a list of kernels to run on arrays."""

from collections import defaultdict
from collections.abc import Sequence

from strew.backends.shared import actions
from strew.backends.shared.compiler import Compiler
from strew.ir.dtypes import Array
from strew.ir.expr import Buffer, Expr, Value
from strew.ir.host import Env
from strew.ir.program import Program
from strew.passes.fusion import Fused, fuse
from strew.runtime.steps import Binding, KernelStep, bind, symbols_of


class Routine:
    def __init__(
        self, program: Program, compiler: Compiler, donated: frozenset[Buffer] = frozenset()
    ) -> None:
        """The last kernel may overwrite the `donated` inputs."""
        partition = fuse(program, can_delegate=lambda _: False)
        kernels = [step for step in partition.steps if isinstance(step, Fused)]
        self._outputs = [partition.resolve(output) for output in program.outputs]
        self._machine = compiler.machine
        self._repeats = [k for k, out in enumerate(self._outputs) if out in self._outputs[:k]]
        made = {fused.out for fused in kernels}
        last_use = {value: fused for fused in kernels for value in (fused.out, *fused.reads)}
        revealed: dict[Value, dict[Expr, Binding]] = defaultdict(dict)
        for symbol in (symbol for fused in kernels for symbol in symbols_of(fused)):
            source = partition.resolve(symbol.payload[0])
            revealed[source][symbol] = symbol, source, symbol.payload[1]
        self._steps: list[tuple[KernelStep, list[Binding], frozenset[Buffer]]] = []
        for fused in kernels:
            dead = frozenset(
                value
                for value in (fused.out, *fused.reads)
                if value in made and last_use[value] is fused and value not in self._outputs
            )
            spare = dead | donated if fused is kernels[-1] else dead
            step = KernelStep(fused, program, compiler, spare=spare, requires=fused.requires)
            self._steps.append((step, list(revealed[fused.out].values()), dead))

    def replay(self, symbols: Env, inputs: Sequence[Buffer]) -> actions.Replay | None:
        """A faster way to repeat a run that succeeded, if there is one."""
        if self._repeats or any(bindings for _, bindings, _ in self._steps):
            return None
        bound = (action for step, _, _ in self._steps for action in step.bind(symbols))
        return actions.replay(bound, inputs, self._outputs)

    def __call__(self, env: Env) -> list[Array]:
        """`env` has the inputs, and the values of their symbols."""
        for step, bindings, dead in self._steps:
            step(env)
            if bindings:
                bind(bindings, env)
            for value in dead:
                del env[value]
        results = [env[output] for output in self._outputs]
        for position in self._repeats:
            results[position] = self._machine.copy_of(results[position])
        return results
