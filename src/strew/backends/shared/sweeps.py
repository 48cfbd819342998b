"""The ways to run a Sweep."""

import functools

from strew.backends.shared.actions import Action, Allocate, Launch, Operands
from strew.backends.shared.machine import Filler, Machine
from strew.ir import host, interpreter
from strew.ir.expr import Buffer
from strew.ir.host import Env
from strew.ir.statements import Gather, Offsets, Positions, Sweep


class Sweeper:
    """Computes the values in a kernel. A library's pass over them runs at the speed of memory."""

    def __init__(self, sweep: Sweep, machine: Machine) -> None:
        self._out, self._machine = sweep.out, machine
        self._values = Buffer("values", sweep.value.dtype, (var.extent for var in sweep.domain))
        self._fill = Filler(Gather(self._values, sweep.value), machine)
        self._finish = self._list if isinstance(sweep, Positions) else self._sum
        self._end = host.evaluator([sweep.end]) if isinstance(sweep, Offsets) else None

    def bind(self, sizes: Env) -> list[Action]:
        finish = functools.partial(self._check, self._end(sizes)[0]) if self._end else self._finish
        return [*self._fill.bind(sizes), finish]

    def _check(self, end: int, env: Env) -> None:
        env[self._out] = env.pop(self._values)
        interpreter.check_offsets(self._machine.on_host(env[self._out]), end)

    def _list(self, env: Env) -> None:
        env[self._out] = self._machine.positions(env.pop(self._values))

    def _sum(self, env: Env) -> None:
        env[self._out] = self._machine.running_sum(env.pop(self._values))


class Owners:
    """The ids that known offsets stand for."""

    def __init__(self, ids: Buffer, offsets: Buffer, machine: Machine) -> None:
        self._ids, self._offsets, self._machine = ids, offsets, machine
        self._sizes = host.evaluator([*ids.shape, *offsets.shape])

    def bind(self, sizes: Env) -> list[Action]:
        count, entries = self._sizes(sizes)
        job = self._machine.owners(count, entries - 1, self._offsets.dtype)
        allocate = Allocate(self._ids, (count,), self._machine.memory)
        return [allocate, Launch(job, Operands([self._ids, self._offsets] * 2))]
