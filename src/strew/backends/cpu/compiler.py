"""Turns each loop of a program into a runner."""

from strew.backends.cpu import direct, threads
from strew.backends.cpu.actions import Runner
from strew.backends.cpu.gathers import gather_runner
from strew.backends.cpu.kernel import Machine
from strew.backends.cpu.memory import Memory
from strew.backends.cpu.schedules import Ids, ScatterRunner
from strew.backends.cpu.sweeps import Sweeper
from strew.ir.expr import Buffer, Expr, Shape
from strew.ir.rows import Rows
from strew.ir.statements import Gather, Loop, Sweep


class Compiler:
    """Compiles the loops of one program. Give it them in the order in which they will run."""

    def __init__(self, thread_count: int, memory: Memory | None = None) -> None:
        self.machine = Machine(threads.pool(thread_count), memory or Memory())
        self._ids: dict[tuple[Shape, Expr, Expr], Ids] = {}

    def compile(
        self, loop: Loop, epilogue: Gather | None = None, spare: frozenset[Buffer] = frozenset()
    ) -> Runner:
        """The loop may overwrite the `spare` buffers."""
        if isinstance(loop, Gather):
            return gather_runner(loop, spare, self.machine)
        if isinstance(loop, Sweep):
            return Sweeper(loop, self.machine)
        rows = Rows.of(direct.in_memory_order(loop))
        ids = self._ids.setdefault(rows.identity, Ids())
        ids.users.append(ScatterRunner(rows, epilogue, spare, ids, self.machine))
        return ids.users[-1]
