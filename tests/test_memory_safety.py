"""Kernels on arrays that lie against unreadable pages, so that a stray access ends the process.

Each result is compared with the interpreter's. A seed fixes a function, its types and its layouts,
and then tries STREW_CASES shapes and sets of indices.
"""

import contextlib
import ctypes
import math
import mmap
import os

import numpy as np
import pytest
from helpers import BFLOAT16, assert_same, expected_of, small_numbers
from hypothesis import given, settings
from programs import programs

import strew
from strew.arrays import plans
from strew.backends.cpu.memory import Memory
from strew.ir import dtypes, interpreter
from strew.ir.statements import Positions

CASES = int(os.environ.get("STREW_CASES", 12))
TYPES = [*map(np.dtype, "float32 float32 float64 float16 int8 int32 int64".split()), BFLOAT16]
REDUCTIONS = ["replace", "sum", "prod", "mean", "min", "max"]
METHODS = dict(zip(REDUCTIONS, ["set", "add", "mul", "mean", "min", "max"], strict=True))
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(shape, dtype, at_end=True):
    size, page = int(math.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    return np.ndarray(shape, dtype, memory, page + (inner - size) * at_end)


@pytest.fixture
def guarded_scratch(monkeypatch, low_thresholds):
    monkeypatch.setattr(Memory, "empty", lambda _, shape, dtype: guarded(shape, dtype))
    monkeypatch.setattr(Memory, "maker", lambda _, shape, dtype: lambda: guarded(shape, dtype))


class Call:
    """`fixed` draws what is the same for all cases of a seed, and `rng` all else."""

    def __init__(self, seed, case):
        self.fixed, self.rng = np.random.default_rng(seed), np.random.default_rng([seed, case])
        self.dtype, self.reduce = self.pick(TYPES), self.pick(REDUCTIONS)
        self.shape = [self.extent() for _ in range(self.pick([1, 2, 2, 2, 3]))]
        self.outside = self.pick(["raise", "raise", "drop"])
        self.axis = self.pick(range(len(self.shape)))
        self.shape[self.axis] = self.size = int(self.rng.choice([2, 3, 9, 40]))
        self.count = int(self.rng.choice([0, 1, 5, 33, 120], p=[0.02, 0.02, 0.2, 0.38, 0.38]))

    def pick(self, options):
        return options[self.fixed.integers(len(options))]

    def extent(self):
        extents = self.pick([[1], [2, 3, 4], [2, 5, 8, 17], [7, 16, 33, 70]])
        return int(self.rng.choice(extents)) * (self.rng.random() > 0.01)

    def along(self, extent):
        return [extent if axis == self.axis else n for axis, n in enumerate(self.shape)]

    def placed(self, array):
        """Perhaps transposed, reversed or with gaps."""
        axes = self.fixed.permutation(array.ndim) if self.pick([0, 0, 1]) else range(array.ndim)
        steps = [self.pick([1] * 6 + [2, -1, -3]) for _ in axes]
        room = [max((n - 1) * abs(step) + 1, 0) for n, step in zip(array.shape, steps, strict=True)]
        memory = guarded([room[axis] for axis in axes], array.dtype, self.rng.random() < 0.7)
        view = memory.transpose(np.argsort(axes))[(*(slice(None, None, s) for s in steps), ...)]
        view[...] = array
        return view

    def values(self, shape):
        numbers = small_numbers(self.rng, shape, self.dtype)
        return self.placed(np.sign(numbers) if self.reduce == "prod" else numbers)

    def ids(self, shape, extent, wraps=True):
        rng, dtype = self.rng, self.pick(["int64", "int64", "int32", "int8"])
        ids = rng.integers(-extent * wraps, max(extent, 1), shape, dtype)
        ids *= rng.random(shape) < rng.choice([1, 1, 0.2, 0])
        if rng.random() < 0.3:
            ids = np.sort(ids % max(extent, 1), None).reshape(shape)
        if ids.size and rng.random() < 0.05:
            limits = np.iinfo(dtype)
            wrong = rng.choice([extent, -extent * wraps - 1, limits.max, limits.min])
            ids.flat[rng.integers(ids.size)] = wrong
        return self.placed(ids)

    def target(self):
        data = self.values(self.shape)
        return data, self.pick([None, data, self.values(self.shape)])

    def segments(self):
        form = self.pick(["ids", "ids", "prepared", "offsets"])
        if form == "offsets":
            inner = np.sort(self.rng.integers(self.count + 1, size=self.size - 1))
            return None, self.placed(np.array([0, *inner, self.count]))
        ids = self.ids([self.count], self.size, wraps=False)
        return strew.prepare(
            ids, self.size, outside=self.outside
        ) if form == "prepared" else ids, None


def take(c):
    strew.take(c.values(c.shape), c.ids([c.count, 2][: c.pick([1, 2])], c.size), c.axis)


def elements(c):
    (data, out), shape = c.target(), c.along(c.count)
    ids = c.ids([n if c.pick([0, 1, 1]) else min(n, 1) for n in shape], c.size)
    ids = np.broadcast_to(ids, shape)
    if c.pick([0, 0, 1]):
        strew.gather_elements(data, ids, c.axis)
    else:
        strew.scatter_elements(data, ids, c.values(shape), c.axis, c.reduce, c.pick([0, 1]), out)


def tuples(c):
    (data, out), length = c.target(), c.axis + 1
    ids = c.ids([c.count, length], min(c.shape[:length]))
    if c.pick([0, 0, 1]):
        strew.gather_nd(data, ids)
    else:
        strew.scatter_nd(data, ids, c.values([c.count, *c.shape[length:]]), c.reduce, out=out)


def subscripts(c):
    (data, out), key = c.target(), []
    for extent in c.shape:
        start, stop = map(int, c.rng.integers(-extent - 1, extent + 2, 2))
        key.append(c.pick([slice(None), slice(start, stop, c.pick([1, 2, -1]))]))
    mask = c.placed(c.rng.random(c.size) < 0.5)
    key[c.axis] = c.pick([key[c.axis], mask, c.ids([c.count], c.size)])
    selection = strew.at(data)[tuple(key)]
    shape = selection.get().shape
    getattr(selection, METHODS[c.reduce])(c.values(c.pick([shape, shape, ()])), out)


def segments(c):
    (ids, offsets), values = c.segments(), c.values(c.along(c.count))
    is_float = dtypes.kind(c.dtype) == "float"
    job = c.pick([c.reduce] * 3 + ["argmax", "argmin"] + ["logsumexp", "softmax"] * is_float)
    if job == "softmax":
        strew.segment_softmax(values, ids, c.size, axis=c.axis, offsets=offsets, outside=c.outside)
    else:
        strew.segment_reduce(
            values, ids, c.size, job, axis=c.axis, offsets=offsets, outside=c.outside
        )


def graphs(c):
    (target, offsets), source = c.segments(), c.ids([c.count], c.size, wraps=False)
    x, weight = c.values(c.shape), c.pick([None, c.values([c.count])])
    strew.propagate(
        x, source, target, c.size, weight, c.reduce, axis=c.axis, offsets=offsets, outside=c.outside
    )


FUNCTIONS = [take, elements, tuples, subscripts, segments, segments, graphs]


def interpreted(bound, arrays):
    env = bound._symbols | dict(zip(bound.plan.buffers, arrays, strict=False))
    for statement in bound.plan.program.statements:
        env[statement.out] = result = interpreter.run(statement, env)
        if isinstance(statement, Positions):
            env[statement.out.shape[1]] = result.shape[1]
    return [env[result] for result in bound.plan.results]


@pytest.fixture
def compared(monkeypatch):
    """Runs the interpreter beside every plan. Gives a list with an entry for each run."""
    compute, runs = plans.Bound.__call__, []

    def run(bound, arrays):
        before = [array.copy() for array in arrays]
        runs.append(None)
        try:
            expected = interpreted(bound, arrays)
        except strew.BadIndexError:
            with pytest.raises(strew.BadIndexError):
                compute(bound, arrays)
            assert all(map(np.array_equal, arrays, before))
            raise
        results = compute(bound, arrays)
        for actual, wanted in zip(results, expected, strict=False):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            if not np.array_equal(actual, wanted):  # only powers and logarithms round differently
                assert not dtypes.is_exact(actual.dtype)
                tolerance = 0.01 if dtypes.is_half(actual.dtype) else 1e-5
                np.testing.assert_allclose(actual.astype("d"), wanted.astype("d"), tolerance, 1e-6)
        return results

    monkeypatch.setattr(plans.Bound, "__call__", run)
    return runs


@pytest.mark.parametrize("seed", range(settings().max_examples // 2))
def test_array_functions(guarded_scratch, compared, seed):
    for case in range(CASES):
        plans.recent.clear()  # or a repeated call would bypass the comparison
        with contextlib.suppress(strew.BadIndexError):
            FUNCTIONS[seed % len(FUNCTIONS)](Call(seed, case))
    assert len(compared) >= CASES


@settings(max_examples=settings().max_examples // 3)
@given(programs())
def test_sessions(guarded_scratch, program):
    model, feed = program
    placed = {name: guarded(array.shape, array.dtype) for name, array in feed.items()}
    for name, array in feed.items():
        placed[name][...] = array
    expected = expected_of(model, feed)
    for actual, wanted in zip(strew.Session(model, 2).run(None, placed), expected, strict=True):
        assert_same(actual, wanted)
