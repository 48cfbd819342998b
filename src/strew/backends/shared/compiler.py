"""Turns each loop of a program into a runner."""

from strew.backends.shared import direct
from strew.backends.shared.actions import Runner
from strew.backends.shared.dense import DenseSum
from strew.backends.shared.gathers import gather_runner
from strew.backends.shared.machine import Machine
from strew.backends.shared.scatters import Ids
from strew.backends.shared.sweeps import Owners, Sweeper
from strew.ir.expr import Buffer, Expr, Op, Shape
from strew.ir.rows import Rows
from strew.ir.statements import Gather, Loop, Sweep


class Compiler:
    """Compiles the loops of one program. Give it them in the order in which they will run."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._ids: dict[tuple[Shape, Expr, Expr], Ids] = {}

    def compile(
        self, loop: Loop, epilogue: Gather | None = None, spare: frozenset[Buffer] = frozenset()
    ) -> Runner:
        """The loop may overwrite the `spare` buffers."""
        if isinstance(loop, Gather):
            return gather_runner(loop, spare, self.machine)
        if isinstance(loop, Sweep):
            known = loop.out.groups
            return (
                Owners(loop.out, known.offsets, self.machine)
                if known
                else Sweeper(loop, self.machine)
            )
        if loop.reduce.is_dense and not loop.value.has(Op.CASE):
            return DenseSum(loop, epilogue, self.machine)
        rows = Rows.of(direct.in_memory_order(loop))
        ids = self._ids.setdefault(rows.identity, Ids())
        ids.users.append(self.machine.scatter_runner()(rows, epilogue, spare, ids, self.machine))
        return ids.users[-1]
