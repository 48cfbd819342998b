"""Ids out of range raise, or are dropped when that is asked for."""

import dask.array as da
import numpy as np
import pytest
import torch
from exports import assert_exports
from hypothesis import given
from hypothesis import strategies as st

import strew
from strew import torch_scatter

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
X, GOOD, BAD = np.array([1.0, 2.0, 4.0]), [0, 1, 1], [0, -1, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: strew.segment_reduce(X, BAD),
        lambda: strew.segment_reduce(X, BAD, 2, "argmax"),
        lambda: strew.segment_softmax(X, BAD),
        lambda: strew.propagate(X, GOOD, BAD),
        lambda: strew.propagate(X, BAD, GOOD),
        lambda: strew.propagate(X, BAD, offsets=[0, 1, 3]),
        lambda: strew.propagate(X, BAD, strew.prepare(GOOD)),
        lambda: strew.prepare(BAD),
        lambda: strew.prepare([1, 0, 0], source=BAD),
        lambda: strew.segment_reduce(da.from_array(X), BAD).compute(),
        lambda: strew.propagate(da.from_array(X), BAD, GOOD).compute(),
        lambda: torch_scatter.scatter_max(torch.tensor(X), torch.tensor(BAD)),
        lambda: torch_scatter.scatter_softmax(torch.tensor(X), torch.tensor(BAD)),
        lambda: torch_scatter.gather_coo(torch.tensor(X), torch.tensor(BAD)),
        lambda: torch_scatter.segment_csr(torch.tensor(X)[None], torch.tensor([BAD])),
    ],
)
def test_a_negative_id_raises(call):
    with pytest.raises(strew.BadIndexError, match=r"index -1 at \w+\[(0, )?1\]"):
        call()


def test_outside_takes_two_words():
    for call in (strew.segment_reduce, strew.segment_softmax, strew.prepare):
        with pytest.raises(ValueError, match="'raise' or 'drop', got 'wrap'"):
            call(*(X, GOOD)[call is strew.prepare :], outside="wrap")


def padded(rng, count, size):
    ids = rng.integers(max(size, 1), size=count)
    wrong = rng.choice([-1, -100, size, size + 1, 255, np.iinfo("i8").min], count)
    return np.where(rng.random(count) < rng.choice([0, 0.3, 1]), wrong, ids)


def as_given(rng, ids, size):
    way = rng.choice(["ids", "prepared", "open"])
    if way == "ids":
        return {"ids": ids, "size": size, "outside": "drop"}
    return {
        "ids": strew.prepare(ids, size if way == "prepared" else None, outside="drop"),
        "size": size,
    }


REDUCTIONS = "sum prod mean min max replace argmax logsumexp softmax".split()


@pytest.mark.usefixtures("low_thresholds")
@given(seeds, st.sampled_from(REDUCTIONS), st.sampled_from([(), (3,), (16,)]), st.booleans())
def test_dropping_is_filtering(rng, reduce, row, is_lazy):
    count, size = rng.choice([0, 1, 60]), int(rng.choice([0, 1, 7]))
    ids, values = padded(rng, count, size), rng.uniform(0.5, 2, (count, *row))
    kept = (ids >= 0) & (ids < size)
    values[~kept] = np.nan
    given, segments = da.from_array(values, 25) if is_lazy else values, as_given(rng, ids, size)
    if reduce == "softmax":
        found, expected = strew.segment_softmax(given, **segments), np.zeros_like(values)
        expected[kept] = strew.segment_softmax(values[kept], ids[kept], size)
    else:
        found = strew.segment_reduce(given, reduce=reduce, **segments)
        expected = strew.segment_reduce(values[kept], ids[kept], size, reduce)
    if reduce == "argmax" and kept.any():
        is_hit = np.isin(np.arange(size), ids).reshape(size, *[1] * len(row))
        expected = np.flatnonzero(kept)[expected] * is_hit
    np.testing.assert_allclose(np.asarray(found), expected, 1e-12, strict=True)


@pytest.mark.usefixtures("low_thresholds")
@given(
    seeds,
    st.sampled_from(["sum", "mean", "max", "prod"]),
    st.sampled_from(["plain", "target", "graph", "fixed", "open", "offsets", "lazy"]),
)
def test_dropped_edges_reach_no_result_and_no_gradient(rng, reduce, way):
    count, rows, size = (int(rng.choice(sizes)) for sizes in ([0, 1, 50], [0, 1, 6, 6], [1, 7]))
    source, target = padded(rng, count, rows), padded(rng, count, size)
    if way == "offsets":
        target = np.sort(rng.integers(size, size=count))
    kept = (source >= 0) & (source < rows) & (target >= 0) & (target < size)
    x = torch.tensor(rng.uniform(0.5, 2, (rows, 3)), requires_grad=True)
    w = torch.tensor(np.where(kept, rng.uniform(0.5, 2, count), np.inf), requires_grad=True)
    expected = strew.propagate(x, source[kept], target[kept], size, w[kept], reduce)
    options = {"size": size, "weight": w, "reduce": reduce}
    if way == "lazy":
        table, options["weight"] = da.from_array(x.detach().numpy(), 4), w.detach().numpy()
        found = strew.propagate(table, source, target, outside="drop", **options)
        return np.testing.assert_allclose(found.compute(), expected.detach(), 1e-12)
    if way in ("plain", "offsets"):
        offsets = np.searchsorted(target, np.arange(size + 1))
        options |= {"target": target} if way == "plain" else {"offsets": offsets}
        found = strew.propagate(x, source, outside="drop", **options)
    elif way == "target":
        found = strew.propagate(x, source, strew.prepare(target, size, outside="drop"), **options)
    else:
        fixed = options.pop("weight").detach() if way == "fixed" else None
        known = None if way == "open" else size
        graph = strew.prepare(target, known, source=source, weight=fixed, outside="drop")
        found = strew.propagate(x, graph, **options)
    wanted = [x] if way == "fixed" else [x, w]
    outcomes = [
        (out, torch.autograd.grad(out.square().sum(), wanted, materialize_grads=True))
        for out in (found, expected)
    ]
    return torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "max", "logsumexp", "softmax"])
def test_a_dropped_value_has_no_gradient(reduce):
    def function(values, ids):
        if reduce == "softmax":
            return strew.segment_softmax(values, ids, 2, outside="drop")
        return strew.segment_reduce(values, ids, 2, reduce, outside="drop")

    values = torch.tensor([1, np.nan, 2, np.inf, 3], requires_grad=True)
    ids = torch.tensor([0, -1, 0, 2, 1])
    found, expected = (
        torch.autograd.grad(function(values[rows], ids[rows]).square().sum(), values)
        for rows in (slice(None), slice(None, None, 2))
    )
    torch.testing.assert_close(found, expected)


def test_dropping_compiles_and_exports():
    def function(x, source, target):
        summed = strew.propagate(x, source, target, outside="drop")
        return strew.segment_reduce(summed, source[:4], 3, "max", outside="drop")

    args = (
        torch.arange(12.0).view(4, 3),
        torch.tensor([1, -1, 0, 9, 3]),
        torch.tensor([0, 1, -2, 2, 2]),
    )
    expected = torch.tensor([[9.0, 10, 11], [3, 4, 5], [0, 0, 0]])
    assert torch.equal(function(*args), expected)
    assert torch.equal(torch.compile(function, backend="strew", fullgraph=True)(*args), expected)
    assert_exports(function, args)


def test_ids_of_each_element_and_unsigned_ones_are_dropped():
    values, ids = np.arange(6).reshape(2, 3), np.array([[0, -1, 1], [5, 0, 1]])
    assert strew.segment_reduce(values, ids, 2, axis=1, outside="drop").tolist() == [[0, 2], [4, 5]]
    assert strew.segment_reduce([1, 2], np.uint64([2**64 - 1, 0]), 1, outside="drop").tolist() == [
        2
    ]


def test_gather_csr_takes_empty_input():
    assert torch_scatter.gather_csr(torch.empty(0, 3), torch.empty(0).long()).shape == (0, 3)


def test_the_drop_in_refuses_what_has_no_meaning():
    with pytest.raises(ValueError, match="floating point"):
        torch_scatter.scatter_std(torch.tensor(X) * 1j, torch.tensor(GOOD))
    with pytest.raises(ValueError, match="at least 1 axis"):
        torch_scatter.segment_coo(torch.tensor(X), torch.tensor(0))
