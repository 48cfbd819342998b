"""Random gathers and scatters as IR, with their inputs and the NumPy index that they mean."""

from dataclasses import dataclass, replace

import numpy as np
from helpers import DTYPES, INTEGERS, small_numbers
from hypothesis import strategies as st

from strew.ir import dtypes, host, indexing, movement
from strew.ir.expr import const
from strew.ir.program import Program
from strew.ir.reductions import REDUCTIONS
from strew.ir.statements import Loop


@dataclass
class Case:
    statement: Loop
    env: dict
    data: np.ndarray
    key: tuple
    updates: np.ndarray


class Builder:
    def __init__(self, draw):
        self.draw, self.program, self.env = draw, Program(), {}
        self.rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        self.extents = {}

    def extent(self, size):
        """Equal sizes share a symbol here, or are fixed, so that the analysis sees both."""
        if size not in self.extents:
            symbol = self.program.buffer("size", dtypes.INT64, [None]).shape[0]
            self.extents[size] = const(size) if self.draw(st.booleans()) else symbol
            self.env[symbol] = size
        return self.extents[size]

    def tensor(self, name, array):
        buffer = self.program.buffer(name, array.dtype, map(self.extent, array.shape))
        self.env[buffer] = np.array(array, order="C")
        return buffer

    def ids(self, extent, shape):
        dtype = self.draw(st.sampled_from(INTEGERS))
        ids = np.asarray(
            self.rng.integers(-extent if dtype.kind == "i" else 0, max(extent, 1), shape)
        )
        pattern = self.draw(st.sampled_from(["uniform", "sorted", "hub", "equal"]))
        if pattern == "sorted":
            ids = np.sort(ids % max(extent, 1), axis=None).reshape(shape)
        elif pattern != "uniform":
            ids = np.where(
                self.rng.random(shape) < (0.6 if pattern == "hub" else 1), extent // 2, ids
            )
        return np.asarray(ids).astype(dtype)

    def view(self, read):
        out = self.program.buffer("view", read.value.dtype, read.shape)
        self.program.add_read(out, read, "view", ())
        return out


SIZES = st.sampled_from([1, 1, 2, 3, 4, 5, 8, 17, 0])
COUNTS = st.sampled_from([1, 2, 7, 30, 90, 0])


def selection(build, data):
    draw, shape = build.draw, data.shape
    buffer = build.tensor("data", data)
    form = (
        draw(st.sampled_from(["axis", "axis", "elements", "expanded", "tuples"]))
        if shape
        else "tuples"
    )
    axis = draw(st.integers(0, max(len(shape) - 1, 0)))
    if form == "axis":
        ids = build.ids(
            shape[axis], draw(st.lists(COUNTS, max_size=1)) + draw(st.lists(SIZES, max_size=1))
        )
        return (
            buffer,
            indexing.along_axis(buffer, build.tensor("ids", ids), axis),
            (*[slice(None)] * axis, ids),
        )
    if form != "tuples":
        extents = [
            draw(COUNTS) if a == axis else max(n - draw(st.sampled_from([0, 0, 1])), 0)
            for a, n in enumerate(shape)
        ]
        narrow = [n if a == axis or form == "elements" else 1 for a, n in enumerate(extents)]
        if draw(st.sampled_from([False, False, True])):  # one index for a whole run of updates
            narrow[axis] = 1
        ids = build.ids(shape[axis], narrow)
        index = build.view(
            movement.expand(build.tensor("ids", ids), tuple(map(build.extent, extents)))
        )
        key = list(np.indices(extents))
        key[axis] = np.broadcast_to(ids, extents)
        return buffer, indexing.elements(buffer, index, axis), tuple(key)
    batch = draw(st.integers(0, len(shape) - 1)) if shape else 0
    lead = [*shape[:batch], draw(COUNTS)]
    columns = [build.ids(n, lead).astype(np.int64) for n in shape[batch : max(axis, batch) + 1]]
    build.extents[len(columns)] = const(len(columns))
    if not shape:
        return buffer, indexing.Selection((), ()), ()
    ids = build.tensor("ids", np.stack(columns, -1))
    return buffer, indexing.tuples(buffer, ids, batch), (*np.indices(lead)[:batch], *columns)


@st.composite
def cases(draw, scatter):
    build = Builder(draw)
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(SIZES, max_size=3)) + draw(
        st.lists(st.sampled_from([3, 16, 70]), max_size=1)
    )
    data = small_numbers(build.rng, shape, dtype)
    buffer, selected, key = selection(build, data)
    extents = host.evaluator(selected.shape)(build.env)
    updates = small_numbers(build.rng, extents, dtype)
    if not scatter:
        build.view(indexing.read(buffer, selected))
        return Case(build.program.statements[-1], build.env, data, key, updates)
    reduce = draw(
        st.sampled_from([r for r in REDUCTIONS.values() if dtypes.kind(dtype) in r.kinds])
    )
    if reduce.name == "prod" and not dtypes.is_exact(dtype):  # keep long products exact
        updates = np.asarray(
            np.where(updates.real > 0, 1, -1) * (1j if dtype.kind == "c" else 1)
        ).astype(dtype)
    if reduce.name == "mean" and dtypes.is_integer(dtype):  # sums that overflow the type
        info = np.iinfo(dtype)
        updates = np.asarray(build.rng.integers(info.min, info.max, extents, dtype, endpoint=True))
    if dtypes.kind(dtype) == "float" and updates.size and draw(st.booleans()):
        updates.flat[build.rng.integers(updates.size)] = draw(
            st.sampled_from([np.nan, np.inf, -np.inf])
        )
    write = indexing.write(buffer, selected, build.tensor("updates", updates), reduce)
    build.program.add_write(build.program.buffer("out", dtype, write.shape), write, "scatter", ())
    statement = replace(build.program.statements[-1], include_self=draw(st.booleans()))
    return Case(statement, build.env, data, key, updates)
