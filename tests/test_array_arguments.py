"""What the array functions take, what they refuse, and what they leave alone."""

import doctest
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same

import strew

X, IDS = np.arange(12.0).reshape(4, 3), np.array([0, 2, 2, 1])


@pytest.mark.parametrize("name", ["arrays.md", "pytorch.md", "torch_scatter.md"])
def test_the_manuals_examples(name):
    page = (Path(__file__).parents[1] / "docs" / name).read_text()
    examples = doctest.DocTestParser().get_doctest(page.replace("```", "\n"), {}, "arrays", None, 0)
    outcome = doctest.DocTestRunner().run(examples)
    assert outcome.attempted and not outcome.failed


def test_the_kind_that_goes_in_comes_out():
    assert type(strew.take(torch.tensor(X), IDS)) is torch.Tensor
    assert type(strew.take(X, torch.tensor(IDS))) is np.ndarray
    assert_same(strew.segment_reduce([1, 2, 3], (0, 0, 2)), np.array([3, 0, 3]))
    assert_same(strew.take(X, []), X[:0])
    assert_same(strew.at(np.zeros(2, "u1"))[0].set(3.7), np.uint8([3, 0]))


def test_views_and_maps_are_not_copied(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((100_000, 8)))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    ids = np.broadcast_to(1, 50_000)
    for values in (mapped[::2], mapped[50_000:, ::-1], torch.ones(8, 50_000).T):
        strew.segment_reduce(values, ids)
        tracemalloc.start()
        result = strew.segment_reduce(values, ids)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.tolist() == [[0] * 8, [50_000] * 8] and peak < 100_000


def test_swapped_bytes_and_fields_of_records():
    records = np.zeros(4, [("flag", "u1"), ("value", "f8")])
    records["value"] = X[:, 0]
    assert_same(strew.take(X.astype(">f8"), IDS.astype(">i4")), X[IDS])
    strew.at(records["value"])[IDS].add(1, out=records["value"])
    assert records["value"].tolist() == [1, 4, 8, 9]


@pytest.mark.parametrize("count", [5, 50_000])
def test_values_may_overlap_the_result(count):
    x, ids = np.arange(count * 16.0).reshape(count, 16), np.arange(count)[::-1] // 2
    expected = x.copy()
    np.add.at(expected, ids, x)
    assert_same(strew.at(x)[ids].add(x, out=x), expected)
    expected[1:] = expected[:-1].copy()
    strew.at(x)[1:].set(x[:-1], out=x)
    assert_same(x, expected)
    assert_same(strew.at(x[::-1])[:0].set(0, out=x), expected[::-1])


@pytest.mark.parametrize("count", [5, 50_000])
@pytest.mark.parametrize("method", ["set", "add", "mean"])
def test_a_bad_index_changes_nothing(count, method):
    x, other, ids = np.ones((count, 16)), np.zeros((count, 16)), np.arange(count) + 1
    for out in (x, other):
        with pytest.raises(
            IndexError, match=rf"index {count} at .*\[{count - 1}\].* extent {count}"
        ):
            getattr(strew.at(x)[ids], method)(5, out=out)
    assert (x == 1).all() and not other.any()


def test_a_tensor_knows_that_it_was_written_to():
    x = torch.zeros(3)
    assert strew.at(x)[1].set(2, out=x) is x
    assert x.tolist() == [0, 2, 0] and x._version


def test_a_result_is_never_reused():
    values, ids = np.ones((9000, 4), "f"), np.arange(9000)
    first = strew.take(torch.tensor(values), ids)[1:]
    strew.take(values * 2, ids)
    assert (first == 1).all()


def test_prepared_ids_are_a_copy():
    ids = IDS.copy()
    prepared, expected = strew.prepare(ids), strew.segment_reduce(X, IDS)
    ids[:] = 10**9
    assert_same(strew.segment_reduce(X, prepared), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: strew.take(X, [4]), IndexError, r"take: index 4 at indices\[0\] .* extent 4"),
        (lambda: strew.take(X[:, :0], [4]), IndexError, "index 4"),
        (lambda: strew.take(np.broadcast_to(X[0], (4, 3)), [4]), IndexError, "index 4"),
        (lambda: strew.take(X, [0.5]), TypeError, "indices must be integers, but are float64"),
        (lambda: strew.take(X, IDS, 2), ValueError, "axis 2 is out of range for rank 2"),
        (lambda: strew.take(X, IDS, 0.5), TypeError, "axis must be an integer, got 0.5"),
        (lambda: strew.take(["a"], [0]), TypeError, "data must hold booleans or numbers"),
        (lambda: strew.take(np.ma.array(X), [0]), TypeError, "data must be a plain array"),
        (lambda: strew.take(torch.ones(2).to_sparse(), [0]), ValueError, "dense"),
        (lambda: strew.segment_reduce(X, IDS[:3]), ValueError, r"ids must have shape \[4\].*\[3\]"),
        (lambda: strew.segment_reduce(X, IDS, 2), IndexError, r"index 2 at ids\[1\]"),
        (lambda: strew.segment_reduce(X, IDS, -1), ValueError, "size must be from 0"),
        (lambda: strew.segment_reduce(X, IDS, 3, "add"), ValueError, "logsumexp, got 'add'"),
        (lambda: strew.segment_reduce(X), ValueError, "by ids or by offsets, got neither"),
        (lambda: strew.segment_reduce(X, offsets=[0, 3]), ValueError, "values, 4, but .* 0 to 3"),
        (lambda: strew.segment_reduce(X, offsets=[0, 9, 4]), ValueError, "must not decrease"),
        (lambda: strew.segment_reduce(X[:3], strew.prepare(IDS)), ValueError, "ids must have"),
        (lambda: strew.segment_softmax(IDS, IDS), TypeError, "floating point, but are int64"),
        (lambda: strew.propagate(X, [0, 4], [0, 0]), IndexError, r"4 at source\[1\]"),
        (lambda: strew.propagate(X, [0, 1], [0]), ValueError, "2 edges of source, got 1"),
        (lambda: strew.propagate(X, IDS, IDS, weight=[1, 2]), ValueError, "weight must have"),
        (lambda: strew.propagate(X[:2], strew.prepare(IDS, source=IDS)), IndexError, "index 2"),
        (lambda: strew.prepare([5], 3), IndexError, r"5 at ids\[0\]"),
        (lambda: strew.at(IDS)[0].add(0.5), TypeError, "values must be int64 .* got float64"),
        (lambda: strew.at(X)[IDS].add([1, 2]), ValueError, r"values of shape \[2\]"),
        (lambda: strew.at(X)[0, 0, 0].get(), IndexError, "takes 3 axes"),
        (lambda: strew.at(X)[[True]].get(), IndexError, "mask of shape"),
        (lambda: strew.at(X)[0].set(1, out=X[:2]), ValueError, r"shape \[4, 3\], got \[2, 3\]"),
        (lambda: strew.at(X)[0].set(1, out=np.broadcast_to(X, X.shape)), ValueError, "writable"),
        (lambda: strew.at(X)[0].set(1, out=torch.tensor(X)[0].expand(4, 3)), ValueError, "overlap"),
        (lambda: strew.set_num_threads(0), ValueError, "from 1 to"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, strew.StrewError)


def test_arrays_need_neither_pytorch_nor_onnx():
    program = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import strew
assert strew.get_num_threads() == 1 and strew.segment_reduce([1, 2], [0, 0]).tolist() == [3]
assert not {"torch", "onnx", "onnxruntime"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_wide_values_are_not_narrowed_first():
    assert strew.at(np.array([5], "i4"))[[0]].min(np.array([2**32])).tolist() == [5]
    assert strew.at(np.array([5], "i4"))[[0]].max(np.array([-(2**32) + 9])).tolist() == [5]
    for size in (2, 100_000):
        halves = np.zeros(size, "f2")
        assert strew.at(halves)[[0, 0]].add(np.float32([1e5, 1 - 1e5]), out=halves)[0] == 1
    assert strew.propagate(np.float16([2**-10]), [0], [0], weight=2.0**17).tolist() == [128]


def test_a_prepared_graph_keeps_the_rows_of_x():
    x, source, target = np.arange(6.0).reshape(3, 2), [0, 1, 2], [1, 1, 0]
    expected = strew.propagate(x, source, target)
    assert_same(strew.propagate(x, strew.prepare(target, source=source)), expected)
    assert_same(strew.propagate(x, source, strew.prepare(target)), expected)
    assert_same(strew.propagate(x, strew.prepare(target, 2, source=source)), expected[:2])
    with pytest.raises(IndexError, match="source has index 7, but x has 3 rows"):
        strew.propagate(x, strew.prepare(target, source=[0, 1, 7]))


def test_a_parameter_is_updated_in_place_without_a_copy():
    table = torch.nn.Parameter(torch.zeros(100_000, 4))
    with torch.no_grad(), torch.profiler.profile() as profile:
        strew.at(table)[[1, 1]].add(1, out=table)
    assert table.sum() == 8 and "aten::copy_" not in {event.name for event in profile.events()}


def test_logsumexp_refuses_integers():
    with pytest.raises(TypeError, match="floating point"):
        strew.segment_reduce([1, 2], [0, 0], reduce="logsumexp")
