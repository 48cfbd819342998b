"""The array functions against NumPy and PyTorch, on random shapes, layouts and types."""

import numpy as np
import pytest
import torch
from helpers import BFLOAT16, assert_same, small_numbers
from hypothesis import given, note, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import strew
from strew.arrays.operands import as_array, as_tensor

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
METHODS = {"replace": "set", "sum": "add", "prod": "mul", "min": "min", "max": "max"}
TYPES = [np.dtype(name) for name in ("float32", "float64", "int64", "uint8", "bool", "float16")]

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
few = settings(max_examples=settings().max_examples // 2)


@pytest.fixture(autouse=True)
def default_threads():
    yield
    strew.set_num_threads(None)


def laid_out(rng, array):
    """The same values, perhaps transposed, reversed or with gaps in memory."""
    if rng.random() < 0.6 or not array.ndim:
        return array
    steps, axes = rng.choice([1, 2, -1], array.ndim), rng.permutation(array.ndim)
    room = np.zeros([(array.shape * abs(steps))[axis] for axis in axes], array.dtype)
    view = room.transpose(np.argsort(axes))[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


def updated(data, key, values, reduce):
    result = data.copy()
    if reduce == "replace":  # NumPy does not promise that the last of repeats wins
        places = np.arange(data.size).reshape(data.shape)[key]
        for place, value in np.broadcast(places, values):
            result.flat[place] = value
    else:
        # On a vector, `ufunc.at` misreads values that it must broadcast.
        UFUNCS[reduce].at(result, key, np.broadcast_to(values, np.shape(data[key])).copy())
    return result


def random_key(rng, shape):
    key, axis, common = [], 0, tuple(rng.integers(0, 4, rng.integers(0, 3)))
    while axis < len(shape) and rng.random() < 0.85:
        extent = shape[axis]
        kind = rng.choice(["slice", "int", "array", "mask", "new", "..."])
        if kind == "new":
            key.append(None if rng.random() < 0.8 else True)
        elif kind == "..." and not any(item is ... for item in key):
            key.append(...)
            axis = rng.integers(axis, len(shape) + 1)
        elif kind == "mask":
            key.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.5)
            axis += key[-1].ndim
        elif kind in ("int", "array") and extent:
            own = [n if rng.random() < 0.8 else 1 for n in common]
            index = rng.integers(-extent, extent, own, rng.choice(["int64", "int16"]))
            key.append(
                int(rng.integers(-extent, extent)) if kind == "int" else laid_out(rng, index)
            )
            axis += 1
        else:
            bounds = (None if rng.random() < 0.5 else int(rng.integers(-6, 7)) for _ in "ab")
            key.append(slice(*bounds, rng.choice([None, None, 2, -1, -3])))
            axis += 1
    if any(item is ... for item in key):
        key += [slice(None)] * (len(shape) - axis)
    return tuple(key)


@given(
    seeds,
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5),
    st.sampled_from(TYPES),
    st.sampled_from(list(METHODS)),
)
def test_subscripts_agree_with_numpy(rng, shape, dtype, reduce):
    data, key = laid_out(rng, small_numbers(rng, shape, dtype)), random_key(rng, shape)
    note(key)
    try:
        selected = data[key]
    except IndexError:
        with pytest.raises(IndexError):
            strew.at(data)[key].get()
        return
    assert_same(strew.at(data)[key].get(), selected)
    own = [n if rng.random() < 0.8 else 1 for n in np.shape(selected)[rng.integers(3) :]]
    values = laid_out(rng, small_numbers(rng, own, dtype))
    expected, before = updated(data, key, values, reduce), data.copy()
    out = [None, data, laid_out(rng, np.empty_like(data, order="C"))][rng.integers(3)]
    result = getattr(strew.at(data)[key], METHODS[reduce])(values, out=out)
    assert_same(result, expected)
    assert out is None or result is out
    assert_same(data, expected if out is data else before)


@few
@given(
    seeds,
    arrays.array_shapes(max_dims=3, max_side=6),
    st.sampled_from(["sum", "prod", "mean", "min", "max"]),
    st.booleans(),
)
def test_elements_agree_with_pytorch(rng, shape, reduce, include_self):
    axis = int(rng.integers(-len(shape), len(shape)))
    own = [rng.integers(1, n + 1) for n in shape]
    own[axis] = rng.integers(9)
    index = torch.tensor(rng.integers(shape[axis], size=[rng.choice([1, n]) for n in own])).expand(
        own
    )
    data, updates = (torch.tensor(small_numbers(rng, s, TYPES[0])) for s in (shape, own))
    name = f"a{reduce}" if reduce in ("min", "max") else reduce
    expected = data.scatter_reduce(axis, index, updates, name, include_self=include_self)
    actual = strew.scatter_elements(data, index, updates, axis, reduce, include_self)
    assert torch.equal(actual, expected)
    assert torch.equal(strew.gather_elements(data, index, axis), data.gather(axis, index))


@few
@given(seeds, arrays.array_shapes(max_dims=4, max_side=4), st.sampled_from(list(METHODS)))
def test_tuples_and_take_agree_with_numpy(rng, shape, reduce):
    data = laid_out(rng, small_numbers(rng, shape, TYPES[2]))
    length = rng.integers(len(shape)) + 1
    count = tuple(rng.integers(0, 5, rng.integers(3)))
    key = tuple(rng.integers(-n, n, count) for n in shape[:length])
    indices = laid_out(rng, np.stack(key, -1))
    updates = small_numbers(rng, count + shape[length:], data.dtype)
    assert_same(strew.gather_nd(data, indices), data[key])
    assert_same(
        strew.scatter_nd(data, indices, updates, reduce), updated(data, key, updates, reduce)
    )
    assert_same(strew.take(data, key[-1], length - 1), np.take(data, key[-1], length - 1))
    assert_same(strew.take(data, key[0], None), np.take(data, key[0]))


def test_gather_nd_with_batches():
    data, indices = np.arange(24).reshape(2, 3, 4), np.array([[[2], [0]], [[1], [-1]]])
    assert_same(strew.gather_nd(data, indices, 1), data[np.arange(2)[:, None], indices[..., 0]])


def by_segment(values, ids, size, reduce, axis=0):
    rows, results = np.moveaxis(values, axis, 0), []
    for positions in (np.flatnonzero(ids == s) for s in range(size)):
        own = rows[positions]
        if not len(own):
            results.append(
                np.full(rows.shape[1:], {"prod": 1, "logsumexp": -np.inf}.get(reduce, 0))
            )
        elif reduce.startswith("arg"):
            results.append(positions[getattr(own, reduce)(0)])
        elif reduce == "logsumexp":
            results.append(torch.tensor(own).logsumexp(0).numpy())
        else:
            results.append(own[-1] if reduce == "replace" else getattr(own, reduce)(0))
    dtype = np.int64 if reduce.startswith("arg") else values.dtype
    return np.moveaxis(np.array(results, dtype).reshape(size, *rows.shape[1:]), 0, axis)


def random_segments(rng, count, size):
    """The ids, and one of the ways to pass them."""
    ids = rng.integers(size, size=count) * (rng.random(count) < rng.choice([1, 0.3]))
    way = rng.choice(["ids", "sorted", "prepared", "prepared sorted", "offsets"])
    if way in ("sorted", "prepared sorted", "offsets"):
        ids.sort()
    if way == "offsets":
        return ids, {"offsets": laid_out(rng, np.searchsorted(ids, np.arange(size + 1)))}
    given = laid_out(rng, ids)
    return ids, {"ids": strew.prepare(ids, size) if "prepared" in way else given, "size": size}


SEGMENT_REDUCTIONS = [*UFUNCS, "mean", "replace", "argmin", "argmax", "logsumexp"]
row_shapes = st.sampled_from([(), (), (1,), (3,), (16,), (2, 5), (0,)])


@pytest.mark.usefixtures("low_thresholds")
@given(seeds, row_shapes, st.sampled_from([*SEGMENT_REDUCTIONS, "softmax"]))
def test_segments_agree_with_numpy(rng, row, reduce):
    count = rng.choice([0, 1, 7, 90])
    size = int(rng.choice([1, 4, 30]))
    axis = int(rng.integers(len(row) + 1))
    values = rng.choice(np.float32([-1, 0.5, 1, 2]), (*row[:axis], count, *row[axis:]))
    odd = rng.random(values.shape) < rng.choice([0, 0.1])
    values[odd] = rng.choice([np.nan, np.inf, -np.inf], odd.sum())
    values, (ids, segments) = laid_out(rng, values), random_segments(rng, count, size)
    with np.errstate(all="ignore"):
        if reduce == "softmax":
            actual = strew.segment_softmax(values, **segments, axis=axis)
            powers = np.exp(values - by_segment(values, ids, size, "max", axis).take(ids, axis))
            expected = powers / by_segment(powers, ids, size, "sum", axis).take(ids, axis)
        else:
            actual = strew.segment_reduce(values, **segments, reduce=reduce, axis=axis)
            expected = by_segment(values, ids, size, reduce, axis)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)


@pytest.mark.usefixtures("low_thresholds")
@few
@given(seeds, row_shapes, st.sampled_from(["sum", "mean", "max", "replace"]))
def test_propagate_agrees_with_numpy(rng, row, reduce):
    count = rng.choice([0, 1, 7, 90])
    nodes = rng.choice([1, 9])
    size = int(rng.choice([1, 4, 30]))
    x = small_numbers(rng, (nodes, *row), TYPES[0])
    source = rng.integers(nodes, size=count)
    weight = small_numbers(rng, (count, *row)[: rng.integers(1, 3)], TYPES[0])
    messages = (x[source].T * weight.T).T
    ids, segments = random_segments(rng, count, size)
    expected = by_segment(messages, ids, size, reduce)
    target = segments.pop("ids", None)
    assert_same(
        strew.propagate(x, source, target, weight=weight, reduce=reduce, **segments), expected
    )
    fixed = rng.random() < 0.5
    graph = strew.prepare(ids, size, source=source, weight=weight if fixed else None)
    assert_same(
        strew.propagate(x, graph, weight=None if fixed else weight, reduce=reduce), expected
    )


@pytest.mark.parametrize("width", [1, 3, 16, 100])
@pytest.mark.parametrize("pattern", ["uniform", "hubs", "sorted", "equal"])
def test_the_bits_do_not_depend_on_the_threads(width, pattern):
    rng, count, size = np.random.default_rng(0), 600_000 // width, 3000
    values = rng.standard_normal((count, width), "f")
    ids = rng.integers(size, size=count)
    ids = {"hubs": rng.zipf(1.5, count) % size, "sorted": np.sort(ids), "equal": ids * 0}.get(
        pattern, ids
    )
    results = []
    for threads in (1, 2, 7):
        strew.set_num_threads(threads)
        found = [
            strew.segment_reduce(values, ids, size, r) for r in ("sum", "mean", "argmax", "replace")
        ]
        found += [strew.segment_softmax(values, ids), strew.propagate(values, ids[::-1], ids, size)]
        results.append([array.tobytes() for array in found])
    assert results[0] == results[1] == results[2]
    total = np.zeros((size, width))
    np.add.at(total, ids, values.astype("d"))
    np.testing.assert_allclose(found[0], total, 1e-3, 1e-2)
    last = np.zeros((size, width), "f")
    last[ids] = values
    assert_same(found[3], last)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_short_floats_round_once(dtype):
    values = as_tensor(np.ones((4096, 2), dtype))
    ids = torch.zeros(4096, dtype=torch.int32)
    assert strew.segment_reduce(values, ids).tolist() == [[4096, 4096]]
    assert strew.propagate(values, ids, ids, 1, weight=0.5).tolist() == [[2048, 2048]]
    shares = strew.segment_softmax(values, ids)
    assert shares.dtype == values.dtype and (as_array(shares) == 2.0**-12).all()
