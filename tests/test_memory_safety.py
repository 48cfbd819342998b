"""Kernels on arrays that lie against unreadable pages, so that a stray access ends the process."""

import ctypes
import math
import mmap

import numpy as np
import pytest
from helpers import BFLOAT16, small_numbers
from hypothesis import given
from hypothesis import strategies as st
from test_arrays import SEGMENT_REDUCTIONS, by_segment, seeds

import strew
from strew.backends.cpu.memory import Memory

CASES_FOR_EACH_SEED = 12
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


def placed(rng, array):
    steps = rng.choice([1, 2, -1], array.ndim) if rng.random() < 0.25 else np.ones(array.ndim, int)
    room = [
        max(n * abs(step) - abs(step) + 1, 0) for n, step in zip(array.shape, steps, strict=True)
    ]
    view = guarded(room, array.dtype, rng.random() < 0.7)[
        tuple(slice(None, None, s) for s in steps)
    ]
    view[...] = array
    return view


def check(rng, job, dtype, width):
    count, size = int(rng.choice([0, 1, 5, 33, 200])), int(rng.choice([1, 2, 9, 70]))
    ids = rng.integers(-size, size, count) * (rng.random(count) < rng.choice([1, 0.2]))
    ids = np.sort(ids % size) if rng.random() < 0.3 else ids
    values = small_numbers(rng, (size if job == "take" else count, width), dtype)
    if is_bad := count and rng.random() < 0.1:
        ids[rng.integers(count)] = rng.choice([size, -size - 1, 2**40, -(2**63)])

    def call():
        arrays = placed(rng, values), placed(rng, ids)
        return strew.take(*arrays) if job == "take" else strew.segment_reduce(*arrays, size, job)

    if is_bad:
        with pytest.raises(IndexError):
            call()
    else:
        expected = values[ids] if job == "take" else by_segment(values.astype("d"), ids, size, job)
        expected = np.floor(expected) if dtype.kind == "i" else expected
        np.testing.assert_allclose(call().astype("d"), expected.astype("d"), 0.01)


@given(
    seeds,
    st.sampled_from(
        [job for job in ["take", *SEGMENT_REDUCTIONS] if job not in ("prod", "logsumexp")]
    ),
    st.sampled_from([np.dtype("float32"), np.dtype("float64"), np.dtype("int32"), BFLOAT16]),
    st.sampled_from([1, 3, 17, 100]),
)
def test_no_stray_access(guarded_scratch, rng, job, dtype, width):
    for _ in range(CASES_FOR_EACH_SEED):
        check(rng, job, dtype, width)
