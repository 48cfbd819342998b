"""The segment functions on Dask arrays, against the same functions in memory."""

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import assert_same, small_numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from test_arrays import SEGMENT_REDUCTIONS, seeds

import strew

few = settings(max_examples=settings().max_examples // 2)


@pytest.fixture(autouse=True)
def small_chunks():
    with dask.config.set({"array.chunk-size": "200B", "scheduler": "synchronous"}):
        yield


def chunked(rng, array):
    return da.from_array(array, [int(rng.integers(n // 12 + 1, n + 2)) for n in array.shape])


def random_case(rng, dtype="float32"):
    count = rng.choice([0, 1, 70])
    size = int(rng.choice([1, 5, 130]))
    row = [(), (3,), (2, 2)][rng.integers(3)]
    axis = int(rng.integers(len(row) + 1))
    values = small_numbers(rng, (*row[:axis], count, *row[axis:]), np.dtype(dtype))
    return values, rng.integers(0, size, count), size, axis


@given(
    seeds,
    st.sampled_from(SEGMENT_REDUCTIONS),
    st.sampled_from(["float64", "float16", "int64", "int8", "bool"]),
)
def test_reductions(rng, reduce, dtype):
    values, ids, size, axis = random_case(rng, "float32" if reduce == "logsumexp" else dtype)
    if reduce == "prod" and values.dtype.kind == "f":
        values = np.sign(values)
    values = values * 2**61 if values.dtype == np.int64 else values  # a mean must not overflow
    expected = strew.segment_reduce(values, ids, size, reduce, axis=axis)
    lazy = strew.segment_reduce(chunked(rng, values), chunked(rng, ids), size, reduce, axis=axis)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(lazy.compute(), expected, 1e-6, 1e-6, strict=True)


@few
@given(seeds, st.booleans())
def test_softmax(rng, has_offsets):
    values, ids, size, axis = random_case(rng)
    offsets = np.searchsorted(np.sort(ids % size), np.arange(size + 1))
    segments = {"offsets": offsets} if has_offsets else {"ids": ids, "size": size}
    lazy = strew.segment_softmax(chunked(rng, values + 1e4), axis=axis, **segments)
    np.testing.assert_allclose(
        lazy, strew.segment_softmax(values, axis=axis, **segments), 1e-5, strict=True
    )


@few
@given(seeds, st.sampled_from(["sum", "mean", "max", "replace"]))
def test_propagate(rng, reduce):
    x, _, size, axis = random_case(rng)
    count = 40 * bool(x.shape[axis])
    source = rng.integers(max(x.shape[axis], 1), size=count)
    target = rng.integers(size, size=count)
    weight = small_numbers(rng, (count, *x.shape[axis + 1 :])[: rng.integers(3)], x.dtype)
    arrays = [chunked(rng, x), source, chunked(rng, target), size, chunked(rng, weight)]
    expected = strew.propagate(x, source, target, size, weight, reduce, axis=axis)
    assert_same(strew.propagate(*arrays, reduce, axis=axis).compute(), expected)


def test_nothing_runs_early_and_the_result_is_chunked():
    def never(block):
        raise AssertionError

    values = da.ones((100, 4), chunks=30).map_blocks(never, meta=np.empty((0, 0)))
    assert strew.segment_reduce(values, da.zeros(100, dtype=int), 1000).numblocks[0] > 100


def test_the_bits_do_not_depend_on_the_scheduler():
    rng = np.random.default_rng(0)
    lazy = strew.segment_reduce(
        da.from_array(rng.random(3000, "f"), 50), rng.integers(7, size=3000)
    )
    assert lazy.compute().tobytes() == lazy.compute(scheduler="threads", num_workers=5).tobytes()


def test_errors_name_their_cause():
    values = da.ones(6, chunks=2)
    with pytest.raises(IndexError, match=r"chunk that starts at 4: .*index 9"):
        strew.segment_reduce(values, [0, 0, 0, 0, 0, 9], 3).compute()
    with pytest.raises(ValueError, match="reduce must be one of"):
        strew.segment_reduce(values, [0] * 6, 3, "median")
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        strew.segment_reduce(values[values > 0], [0] * 6)
