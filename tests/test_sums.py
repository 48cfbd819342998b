"""The type of a segment's sum, and the error of a long one."""

import dask.array as da
import numpy as np
import pytest
import torch
from helpers import INTEGERS, assert_same, run

import strew

NARROW = [np.dtype(bool), *INTEGERS]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "prod"])
def test_integers_are_reduced_as_their_library_does(dtype, reduce):
    values = np.full((300 if reduce == "sum" else 20, 2), 3).astype(dtype)
    ids, edges = np.zeros(len(values), int), np.arange(len(values))
    expected = getattr(values, reduce)(0, keepdims=True)
    for given in (values, da.from_array(values, 7)):
        assert_same(strew.segment_reduce(given, ids, reduce=reduce), expected)
        assert_same(strew.propagate(given, edges, ids, 1, reduce=reduce), expected)
    tensor = torch.tensor(values)
    found = strew.segment_reduce(tensor, ids, reduce=reduce)
    assert found.dtype == tensor.sum().dtype and found.tolist() == expected.tolist()


def test_a_weighted_sum_of_bytes_does_not_wrap():
    assert strew.propagate(np.int8([100]), [0, 0], [0, 0], weight=np.int8([100, 2])) == 10_200


def test_a_scatter_keeps_the_type_of_its_base():
    assert_same(strew.at(np.uint8([200]))[[0]].add(100), np.uint8([44]))


def long_group(count, size, pattern):
    """Segment 0 is long. With "hub" and "periodic", the others are short."""
    ids = np.random.default_rng(0).integers(size, size=count)
    if pattern == "hub":
        ids[ids % 20 == 1] = 0
    elif pattern == "periodic":
        ids[77::64] = 0
    return np.sort(ids) if pattern == "sorted" else ids


def assert_accurate(found, values, ids):
    """In order, these sums are off by 1e-4 to 1e-2, and NumPy's pairwise ones by about 1e-7."""
    exact = values[ids == 0].astype(np.promote_types(values.dtype, float)).sum(0)
    np.testing.assert_allclose(np.asarray(found)[0], exact, 1e-6)


@pytest.mark.parametrize(
    ("count", "width", "size", "pattern"),
    [
        (3_000_000, 1, 1, "uniform"),
        (3_000_000, 1, 100, "uniform"),
        (3_000_000, 1, 3, "sorted"),
        (2_000_000, 1, 100_000, "hub"),
        (2_000_000, 1, 1_000_000, "periodic"),
        (400_000, 1, 20_000_000, "hub"),
        (1_000_000, 3, 50_000, "hub"),
        (300_000, 16, 2, "uniform"),
        (300_000, 16, 30_000, "hub"),
        (200_000, 64, 20_000, "hub"),
        (200_000, 64, 12, "sorted"),
        (12_000, 2, 1, "uniform"),
    ],
)
def test_a_long_group_keeps_its_digits(count, width, size, pattern):
    ids, values = long_group(count, size, pattern), np.full((count, width), 0.1, "f")
    for _ in range(3):  # the third call is a replay
        assert_accurate(strew.segment_reduce(values, ids, size), values, ids)
    np.testing.assert_allclose(strew.segment_reduce(values, ids, size, "mean")[0], 0.1, 1e-6)
    assert_accurate(strew.segment_reduce(values, strew.prepare(ids, size)), values, ids)
    assert_accurate(strew.propagate(values[:1], ids * 0, ids, size), values, ids)
    out = np.zeros((size, width), "f")
    assert_accurate(strew.at(out)[ids].add(values, out=out), values, ids)


def test_a_replay_notices_when_the_ids_change_their_kind():
    values, spread = np.full(200_000, 0.1, "f"), np.arange(200_000) % 50_000
    in_order = np.zeros(50_000, "f")
    np.add.at(in_order, spread, values)
    for kinds in ("ssslls", "lllssl"):
        strew.set_num_threads(None)  # forgets the replays
        for kind in kinds:
            out, ids = np.zeros(50_000, "f"), spread * (kind == "s")
            strew.at(out)[ids].add(values, out=out)
            assert_same(out, in_order) if kind == "s" else assert_accurate(out, values, ids)


def test_long_sums_in_every_interface():
    count = 1_000_000
    values, ids = np.full(count, 0.1, "f"), np.zeros(count, int)
    feed = {"x": np.zeros(2, "f"), "i": ids, "u": values}
    assert_accurate(run('y = ScatterElements<reduction="add">(x, i, u)', feed)[0], values, ids)
    assert_accurate(strew.segment_reduce(da.from_array(values, 300_000), ids), values, ids)
    assert_accurate(strew.segment_reduce(values * (1 + 2j), ids), values * (1 + 2j), ids)
    np.testing.assert_allclose(strew.segment_softmax(values, ids)[0], 1 / count, 1e-6)
    along_rows = torch.compile(lambda x, i: x[i].sum(1), backend="strew")
    assert_accurate(along_rows(torch.tensor(values)[None], torch.tensor([0])), values, ids)


def test_a_long_float64_sum_drifts_little():
    values, ids = np.full(4_000_000, 0.1), np.zeros(4_000_000, int)
    for segments in (ids, strew.prepare(ids)):
        np.testing.assert_allclose(strew.segment_reduce(values, segments), 400_000, 1e-12)
