"""A stable counting sort of positions by key. Its result does not depend on how it is split."""

import functools

from strew.backends.cpu import jit
from strew.backends.cpu.arithmetic import element_type, shuffle, vector_type
from strew.backends.cpu.assembler import Assembler, Operand
from strew.backends.cpu.threads import Pool
from strew.backends.shared.actions import Job, Memory
from strew.ir.dtypes import Array, DType

_KEYS_PER_TASK = 8192
_LANES = 16


class Sorter:
    """Sorts `count` keys that lie in [0, groups)."""

    def __init__(self, count: int, groups: int, dtype: DType, pool: Pool, memory: Memory) -> None:
        # Each chunk has its own counters, so more chunks than keys per group only add work.
        chunks = max(1, min(pool.threads, count // max(groups, _KEYS_PER_TASK)))
        self._empty, self._dtype = memory.empty, dtype
        self._shapes = (groups + 1,), (chunks, groups), (count,)
        stretches = max(1, min(pool.threads, count // _KEYS_PER_TASK))
        phases = {"bounds": stretches, "count": chunks, "sum": 1, "place": chunks}
        self._bounds, *self._phases = (
            pool.job(_kernel(phase, dtype), (count, groups, chunks), tasks)
            for phase, tasks in phases.items()
        )

    def __call__(self, keys: Array) -> tuple[Array, Array | None]:
        """Where each group starts, and the positions in key order (None if they already are)."""
        offsets = self._empty(self._shapes[0], self._dtype)
        if not self._bounds(keys, offsets, keys, keys):
            return offsets, None
        cursors, order = (self._empty(shape, self._dtype) for shape in self._shapes[1:])
        for phase in self._phases:
            phase(keys, offsets, cursors, order)
        return offsets, order


def hub_test(groups: int, longest: int, dtype: DType, pool: Pool) -> Job:
    """A job on offsets, which reports whether a group has more than `longest` keys."""
    return pool.job(_kernel("hub", dtype), (longest, groups, 1), 1)


def owners(count: int, groups: int, dtype: DType, pool: Pool) -> Job:
    tasks = max(1, min(pool.threads, count // _KEYS_PER_TASK))
    return pool.job(_kernel("owners", dtype), (count, groups, 1), tasks)


@functools.cache
def _kernel(phase: str, dtype: DType) -> jit.Compiled:
    writer = _Writer(dtype)
    getattr(writer, phase)()
    writer.code.do("ret i32 0")
    return jit.Compiled(writer.code.text())


class _Writer:
    def __init__(self, dtype: DType) -> None:
        self._type = element_type(dtype)
        self.code: Assembler
        self.code, arrays, integers = jit.begin_kernel(4, 3)
        self._keys, self._offsets, self._cursors, self._order = arrays
        self._count, self._groups, self._chunks = integers

    def bounds(self) -> None:
        """The offsets of keys that are in order. Reports a fault if they are not.

        A task sets those of the groups that begin in its stretch, with no branch on the keys.
        """
        code = self.code
        start, stop = jit.task_range(code, self._count)
        self._check_order(start, stop)
        first, end = self._groups_before(start), self._groups_before(stop)
        is_last = code(f"icmp eq i64 {stop}, {self._count}")
        end = code(f"select i1 {is_last}, i64 {code(f'add i64 {self._groups}, 1')}, i64 {end}")
        with code.count(first, end) as key:
            self._set(self._offsets, key, stop)
        with code.count_down(start, stop) as position:
            key = self._get(self._keys, position)
            with code.when(code(f"icmp sge i64 {key}, {first}")):
                self._set(self._offsets, key, position)
        least = code.variable("i64", stop)  # an empty group starts where the next one does
        with code.count_down(first, end) as key:
            own = ("i64", self._get(self._offsets, key))
            least.set(code.call("i64", "llvm.smin.i64", ("i64", least.get()), own))
            self._set(self._offsets, key, least.get())

    def _check_order(self, start: str, stop: str) -> None:
        code = self.code
        position = code.variable(
            "i64", code.call("i64", "llvm.smax.i64", ("i64", start), ("i64", 1))
        )
        for lanes in (_LANES, 1):
            vector = f"<{lanes} x {self._type}>"
            with code.advance(position, stop, lanes) as at:
                before, keys = (
                    code(f"load {vector}, ptr {code.address(self._type, self._keys, k)}, align 1")
                    for k in (code(f"sub i64 {at}, 1"), at)
                )
                falls = code(f"icmp sgt {vector} {before}, {keys}")
                falls = code(f"bitcast <{lanes} x i1> {falls} to i{lanes}")
                with code.when(code(f"icmp ne i{lanes} {falls}, 0")):
                    code.leave("ret i32 1")

    def _groups_before(self, position: str) -> str:
        """One more than the key before a position."""
        code = self.code
        found = code.variable("i64", 0)
        with code.when(code(f"icmp sgt i64 {position}, 0")):
            found.set(code(f"add i64 {self._get(self._keys, code(f'sub i64 {position}, 1'))}, 1"))
        return found.get()

    def owners(self) -> None:
        code = self.code
        with code.count(*jit.task_range(code, self._groups)) as key:
            stop = self._get(self._offsets, code(f"add i64 {key}, 1"))
            position = code.variable("i64", self._get(self._offsets, key))
            for lanes in (4, 1):
                keys = shuffle(code, "i64", key, 1, [0] * lanes)
                with code.advance(position, stop, lanes) as at:
                    place = code.address("i64", self._keys, at)
                    code.do(f"store {vector_type('i64', lanes)} {keys}, ptr {place}, align 1")

    def hub(self) -> None:
        code = self.code
        with code.count(0, self._groups) as key:
            stop = self._get(self._offsets, code(f"add i64 {key}, 1"))
            length = code(f"sub i64 {stop}, {self._get(self._offsets, key)}")
            with code.when(code(f"icmp sgt i64 {length}, {self._count}")):
                code.leave("ret i32 1")

    def count(self) -> None:
        code, cursors = self.code, self._cursors_of("%task")
        size = code(f"mul i64 {self._groups}, {int(self._type[1:]) // 8}")
        code.call(
            "void", "llvm.memset.p0.i64", ("ptr", cursors), ("i8", 0), ("i64", size), ("i1", 0)
        )
        with code.count(*jit.task_range(code, self._count)) as position:
            self._take(cursors, position)

    def sum(self) -> None:
        code = self.code
        total = code.variable("i64", 0)
        with code.count(0, self._groups) as key:
            self._set(self._offsets, key, total.get())
            with code.count(0, self._chunks) as chunk:
                cursors = self._cursors_of(chunk)
                found = self._get(cursors, key)
                self._set(cursors, key, total.get())
                total.set(code(f"add i64 {total.get()}, {found}"))
        self._set(self._offsets, self._groups, self._count)

    def place(self) -> None:
        cursors = self._cursors_of("%task")
        with self.code.count(*jit.task_range(self.code, self._count)) as position:
            self._set(self._order, self._take(cursors, position), position)

    def _take(self, cursors: str, position: str) -> str:
        """Advance the cursor of the key at a position. Gives its old value."""
        key = self._get(self._keys, position)
        cursor = self._get(cursors, key)
        self._set(cursors, key, self.code(f"add i64 {cursor}, 1"))
        return cursor

    def _cursors_of(self, chunk: str) -> str:
        first = self.code(f"mul i64 {chunk}, {self._groups}")
        return self.code.address(self._type, self._cursors, first)

    def _get(self, array: str, position: Operand) -> str:
        code = self.code
        value = code(f"load {self._type}, ptr {code.address(self._type, array, position)}")
        return value if self._type == "i64" else code(f"zext {self._type} {value} to i64")

    def _set(self, array: str, position: Operand, value: str) -> None:
        code = self.code
        value = value if self._type == "i64" else code(f"trunc i64 {value} to {self._type}")
        code.do(f"store {self._type} {value}, ptr {code.address(self._type, array, position)}")
