"""Makes up valid inputs for a model. The analysis shows which inputs are indices, and into what."""

import bisect
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from strew.checking.sizes import Scale, Sizer
from strew.checking.spreads import MILD, USUAL, Spread
from strew.frontends.onnx.reader import Reader
from strew.ir import algebra, dtypes, host
from strew.ir.dtypes import Array
from strew.ir.expr import Buffer, Expr, Op, const, find, symbols
from strew.ir.polynomial import total

MAX_BYTES = 2**30
# The range of an index whose extent depends on data, such as a graph's number in a batch.
_OPEN_RANGE = 32

Feed = dict[str, Array]


class Sampler:
    def __init__(self, reader: Reader) -> None:
        self._program = program = reader.program
        self._sizer = Sizer(program, reader.declared_names())
        self._wanted = [value for value in program.inputs if value not in reader.tensors]
        checks = find(Op.CHECKED, *(e for s in program.statements for e in s.expressions))
        self._indices = [
            (branch, check.args[1])
            for check in checks
            for branch in _branches(program.resolve(check.args[0]))
        ]

    @property
    def obstacle(self) -> str | None:
        """Why no input can be made up at all, if that is so."""
        unknown = [value.name for value in self._wanted if not isinstance(value, Buffer)]
        return f"input {unknown[0]!r} is not a numeric tensor of known rank" if unknown else None

    def attempts(
        self,
        scales: Sequence[Scale],
        seed: int = 0,
        negative: bool = False,
        spread: Spread = USUAL,
        sizing: Collection[str] = (),
    ) -> Iterator[Feed]:
        """Feeds that are likely to be valid, the most telling first. Only a run can say.

        Indices keep to their range, the inputs in `sizing` stay small, and others follow `spread`.
        """
        rng = np.random.default_rng(seed)
        inputs = [value for value in self._wanted if isinstance(value, Buffer)]
        for scale in () if self.obstacle else scales:
            sizes = self._sizer.choose(scale)
            shapes = {buffer: host.evaluator(buffer.shape)(sizes) for buffer in inputs}
            if sum(8 * math.prod(shape) for shape in shapes.values()) > MAX_BYTES:
                continue
            for plain in (False, True):
                feed = {
                    b: _numbers(b, shapes[b], rng, MILD if b.name in sizing else spread, plain)
                    for b in inputs
                }
                self._fill_indices(feed, sizes, rng, negative and not plain, plain)
                for symbol, size in sizes.items() if plain or spread is USUAL else ():
                    if symbol.op is Op.ITEM and symbol.payload[0] in feed:
                        feed[symbol.payload[0]].flat[symbol.payload[1]] = size
                yield {buffer.name: array for buffer, array in feed.items()}

    def _fill_indices(
        self,
        feed: dict[Buffer, Array],
        sizes: dict[Expr, int],
        rng: np.random.Generator,
        negative: bool,
        plain: bool,
    ) -> None:
        limits: dict[Buffer, Array] = {}
        for index, extent in self._indices:
            loads = [load for load in _summands(index) if load.payload in feed]
            for load in (load for load in loads if dtypes.is_integer(load.dtype)):
                source = load.payload
                largest = min(dtypes.limits(source.dtype)[1], dtypes.INT64_MAX)
                limit = limits.setdefault(source, np.full(feed[source].shape, largest))
                part = tuple(at.payload if at.op is Op.CONST else slice(None) for at in load.args)
                limit[part] = np.minimum(
                    limit[part], self._range(index, loads, extent, sizes, plain)
                )
        for source, limit in limits.items():
            limit[limit == min(dtypes.limits(source.dtype)[1], dtypes.INT64_MAX)] = _OPEN_RANGE
            lowest = -limit if negative and dtypes.kind(source.dtype) == "signed" else 0
            feed[source] = np.asarray(rng.integers(lowest, limit, limit.shape), source.dtype)

    def _range(
        self, index: Expr, loads: list[Expr], extent: Expr, sizes: dict[Expr, int], plain: bool
    ) -> int:
        """How many values the loads can take with the index still below its extent."""
        (trial,) = Buffer("trial", dtypes.INT64, [None]).shape
        worst = {var: total(var.extent, const(-1)) for var in index.variables}
        worst |= {load: algebra.cast(trial, load.dtype) for load in loads}
        reach = algebra.substitute(index, worst)
        if not self._sizer.is_known(extent):
            return _OPEN_RANGE
        (size,) = host.evaluator([extent])(sizes)
        if reach.has(Op.CHECKED):  # each index inside it has a range of its own
            return max(1, size)
        others = (symbol for symbol in symbols(reach) if symbol is not trial)
        if not host.is_computable(reach) or not all(map(self._sizer.is_known, others)):
            return max(1, min(size, 2 if plain else _OPEN_RANGE))  # it may be a mask
        highest = host.evaluator([reach])
        return max(
            1, bisect.bisect_left(range(size), size, key=lambda n: highest({**sizes, trial: n})[0])
        )


def _branches(index: Expr) -> list[Expr]:
    if index.op in (Op.CASE, Op.WHERE):
        return [branch for side in index.args[1:] for branch in _branches(side)]
    return [index]


def _summands(index: Expr) -> list[Expr]:
    """The loads whose values, and not just positions, make up the index."""
    if index.op is Op.LOAD:
        return [index]
    return [load for arg in index.args if arg.has(Op.LOAD) for load in _summands(arg)]


def _numbers(
    buffer: Buffer, shape: tuple[int, ...], rng: np.random.Generator, spread: Spread, plain: bool
) -> Array:
    """With `plain`, masks and flags are all set: the one pattern whose count is known."""
    if plain and dtypes.is_exact(buffer.dtype):
        return np.ones(shape, buffer.dtype)
    return spread.draw(buffer.dtype, shape, rng)
