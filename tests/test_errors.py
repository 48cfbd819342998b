"""Bad input names its node and its cause, changes nothing, and leaves the session usable."""

import re

import numpy as np
import pytest
from helpers import MODELS, assert_same, build, model_feed, run

import strew

X = np.arange(12, dtype="f").reshape(4, 3)


def ints(*values):
    return np.array(values, np.int64)


def rows(count, width=3):
    return np.ones((count, width), "f")


def raises(kind, *fragments):
    return pytest.raises(kind, match=".*".join(map(re.escape, fragments)))


@pytest.mark.parametrize("bad", [4, -5, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize(
    ("node", "shape", "place"),
    [
        ("Gather(x, i)", (2,), "i[1]"),
        ("GatherND(x, i)", (2, 1), "i[1, 0]"),
        ("GatherElements(x, i)", (2, 3), "i[1, 2]"),
        ("ScatterND(x, i, u)", (2, 1), "i[1, 0]"),
        ('ScatterND<reduction = "mean">(x, i, u)', (2, 1), "i[1, 0]"),
        ('ScatterElements<reduction = "add">(x, i, u)', (2, 3), "i[1, 2]"),
    ],
)
@pytest.mark.parametrize("after", ["y = Identity(t)", "y = Softmax(t)"])
def test_bad_index(node, shape, place, bad, after):
    feed = {"x": X.copy(), "i": np.zeros(shape, np.int64), "u": rows(2)}
    session = strew.Session(build(f"[lookup] t = {node}  {after}", feed, static={"i": [-1]}))
    good = session.run(None, feed)
    feed["i"].flat[-1] = bad
    with raises(IndexError, "node 'lookup'", f"index {bad} at {place}", "extent 4"):
        session.run(None, feed)
    assert_same(feed["x"], X)
    feed["i"].flat[-1] = 0
    assert_same(session.run(None, feed)[0], good[0])


@pytest.mark.parametrize("size", ["small", "medium"])
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("model", ["sage.dynamo", "gcn.dynamo", "gat.legacy"])
def test_bad_edge_in_a_fused_loop(model, end, size):
    path = MODELS / f"{model}.onnx"
    session, feed = strew.Session(path), model_feed(path, size)
    (good,) = session.run(None, feed)
    broken = feed["in1"].copy()
    broken[end, 200] = nodes = len(feed["in0"])
    with raises(IndexError, " node '", f"index {nodes} at ", f"extent {nodes}"):
        session.run(None, {**feed, "in1": broken})
    assert_same(session.run(None, feed)[0], good)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("t = Gather(x, i)  y = Slice(t, zero, one)", X),
        ("t = Gather(x, i)  n = Neg(t)  y = Slice(n, zero, one)", X),
        ("y = Gather(x, i)", X[:, :0]),
        ("y = Gather(x, i)", X[:1]),
        ("y = Gather(x, i)", X[:0]),
        ("t = Expand(x, size)  y = Gather(t, i)", X[:1]),
    ],
)
@pytest.mark.parametrize("static", [False, True])
def test_an_index_is_checked_even_if_nothing_needs_what_it_selects(body, x, static):
    constants = {"zero": [0], "one": [1], "size": [4, 3]}
    with pytest.raises(IndexError):
        run(body, {"x": x, "i": ints(0, 9)}, constants=constants, static=static)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("node", "i", "u", "cause"),
    [
        (
            "ScatterND(x, i, u)",
            ints([0], [1]),
            rows(3),
            "updates have shape [3, 3], expected [2, 3]",
        ),
        ("ScatterND(x, i, u)", ints([0], [1]), rows(2, 4), "updates have shape [2, 4]"),
        ("ScatterND(x, i, u)", ints([0, 0, 0]), rows(1), "tuples of length 3"),
        ("ScatterND(x, i, u)", ints([0, 1]), rows(1), "updates have rank 2, expected 1"),
        (
            "ScatterElements(x, i, u)",
            ints([0] * 4),
            rows(1, 4),
            "[1, 4] exceed data of shape [4, 3]",
        ),
        ("ScatterElements(x, i, u)", ints(0), rows(1), "indices have rank 1"),
        ("ScatterElements<axis = 2>(x, i, u)", ints([0]), rows(1, 1), "axis 2 is out of range"),
        (
            'ScatterElements<reduction = "sum">(x, i, u)',
            ints([0]),
            rows(1, 1),
            "'sum' is not one of",
        ),
        ("GatherND<batch_dims = 1>(x, i)", ints([0], [1]), rows(1), "batch dimensions"),
        (
            "TensorScatter<axis = 1>(x, u, i)",
            ints(0, 0),
            rows(4, 1),
            "write_indices have shape [2]",
        ),
        ("TensorScatter<axis = 1>(x, u)", ints(0), rows(4, 5), "longer on axis 1"),
    ],
)
def test_mismatched_shapes(node, i, u, cause, static):
    with raises(ValueError, "node 'write'", cause):
        run(f"[write] y = {node}", {"x": X, "i": i, "u": u}, opset=24, static=static)


def test_mismatched_shapes_in_a_node_that_was_fused_away():
    feed = {"x": X, "i": ints(0, 1), "w": rows(3)}
    with raises(ValueError, "Mul node 'scale'", "[2, 3] and [3, 3] do not broadcast"):
        run("t = Gather(x, i)  [scale] y = Mul(t, w)", feed)


@pytest.mark.parametrize(
    ("i", "u", "cause"),
    [
        (np.zeros((1, 3), "f"), rows(1), "indices must be integers, but are float32"),
        (ints([0, 0, 0]), rows(1).astype("d"), "updates are float64, but data is float32"),
    ],
)
def test_wrong_type_in_the_model(i, u, cause):
    with raises(TypeError, "ScatterElements node 'write'", cause):
        strew.Session(build("[write] y = ScatterElements(x, i, u)", {"x": X, "i": i, "u": u}))


def test_wrong_feed():
    feed = {"x": X, "i": ints(1)}
    session = strew.Session(build("[lookup] y = Gather(x, i)", feed, static={"x": [1]}))
    with raises(TypeError, "input 'i' of Gather node 'lookup' must be int64, but is int32"):
        session.run(None, {"x": X, "i": np.int32([1])})
    with raises(ValueError, "input 'i' of Gather node 'lookup' is missing"):
        session.run(None, {"x": X})
    with raises(ValueError, "must have shape [x_0, 3], but has [3, 4]"):
        session.run(None, {**feed, "x": X.T})
    with raises(ValueError, "no input 'z'"):
        session.run(None, {**feed, "z": X})
    with raises(ValueError, "no output 'z'"):
        session.run(["z"], feed)
    assert_same(session.run(["y"], feed)[0], X[1:2])


def test_an_error_inside_onnx_runtime_names_its_node():
    with raises(ValueError, "MatMul node 'product'"):
        run("[product] y = MatMul(x, x)", {"x": X})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (build("y = Neg(x)", {"x": X}).SerializeToString()[:30], "cut short"),
        (build("y = Neg(z)", {"x": X}).SerializeToString(), "nothing in the model makes 'z'"),
        (build("y = Neg(z)  z = Neg(y)", {"x": X}).SerializeToString(), "cycle"),
    ],
)
def test_broken_model(content, cause):
    with raises(strew.ModelError, cause):
        strew.Session(content)


@pytest.mark.parametrize("extent", [2**45, 2**62])
def test_a_result_that_cannot_fit(extent):
    feed = {"size": ints(extent), "i": ints(0), "u": X[0, :1]}
    with raises(strew.TooLargeError, "node 'write'"):
        run("z = ConstantOfShape(size)  [write] y = ScatterElements(z, i, u)", feed, static=True)
