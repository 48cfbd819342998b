"""What a schedule needs of the processor that it runs on."""

import abc
import math
from collections.abc import Callable
from typing import Any

from strew.backends.shared.actions import Action, Allocate, Job, Memory, Runner
from strew.backends.shared.nests import Nest
from strew.ir import bounds, host
from strew.ir.dtypes import Array, DType
from strew.ir.expr import Expr
from strew.ir.host import Env
from strew.ir.statements import Gather

Stored = Any  # an array in the machine's memory
# From keys: where each group starts, and the positions in key order (None if they already are).
Sorter = Callable[[Stored], tuple[Stored, Stored | None]]
# From offsets: how many levels of pieces their groups need, and whether any group is long.
Levels = Callable[[Stored], tuple[int, bool]]


class Machine(abc.ABC):
    """Machines that are equal can share their plans."""

    memory: Memory
    piece: int  # a long group is reduced in pieces of so many updates, or of so many pieces
    doubles_long_sums = False  # the pieces of a float32 sum are kept in float64
    long_group: float = math.inf  # from this mean length on, single numbers are reduced in lanes

    @abc.abstractmethod
    def kernel(self, nest: Nest) -> Runner: ...

    @abc.abstractmethod
    def scatter_runner(self) -> Callable[..., Any]:
        """The machine's kind of `ScatterRunner`."""

    @abc.abstractmethod
    def sorter(self, count: int, groups: int, dtype: DType) -> Sorter: ...

    @abc.abstractmethod
    def piece_levels(self, count: int, groups: int, dtype: DType) -> Levels | None:
        """None if no group can be long."""

    @abc.abstractmethod
    def piece_keys(self, offsets: Stored, count: int, size: int) -> Stored:
        """The key of the last update of each whole stretch of `size` updates."""

    @abc.abstractmethod
    def owners(self, count: int, groups: int, dtype: DType) -> Job:
        """A job on int64 keys and their offsets, which fills in the keys."""

    @abc.abstractmethod
    def positions(self, mask: Stored) -> Stored: ...

    @abc.abstractmethod
    def running_sum(self, values: Stored) -> Stored: ...

    @abc.abstractmethod
    def on_host(self, array: Stored) -> Array: ...

    @abc.abstractmethod
    def copy_of(self, array: Stored | Array) -> Stored: ...


class Filler:
    """Allocates a Gather's result and computes it."""

    def __init__(self, gather: Gather, machine: Machine, work: Expr | None = None) -> None:
        self._out, self._memory = gather.out, machine.memory
        self._shape = host.evaluator(gather.out.shape)
        self._kernel = machine.kernel(Nest.of(gather, work))

    def bind(self, sizes: Env) -> list[Action]:
        shape = self._shape(sizes)
        if max(math.prod(shape), *shape, 0) > bounds.MAX_EXTENT:
            raise MemoryError(f"a tensor of shape {list(shape)} is too large")
        return [Allocate(self._out, shape, self._memory), *self._kernel.bind(sizes)]
