"""What Strew writes is right under the weakest reading of ONNX that real runtimes take."""

import numpy as np
import onnx
import onnx_ir
import pytest
from consumers import in_openvino, in_weakest_runtime
from helpers import MODELS, assert_same, build, model_feed, unoptimized

import strew
from strew.backends.onnx import sorting
from strew.backends.onnx.targets import export_target
from strew.frontends.onnx.loading import load_model
from strew.rewriting import rewriter

RNG = np.random.default_rng(0)
END = 2**63 - 1
NUMBERS = {"c0": 0, "c1": 1, "v0": [0], "v1": [1], "last": [-1], "end": [END], "back": [-END]}
ROWS = "c = Unsqueeze(i, v1)  s = Shape(u)  e = Expand(c, s) "
RUNTIMES = [unoptimized, in_openvino, in_weakest_runtime]


def floats(*shape):
    return RNG.integers(-9, 10, shape).astype("f")


def rows_feed(rows, count, width):
    ids = RNG.integers(-rows, rows, count)
    ids[RNG.random(count) < 0.3] = rows // 2
    return {"x": floats(rows, width), "i": ids, "u": floats(count, width)}


def assert_right_everywhere(result, model, *feeds, runtimes=RUNTIMES):
    for feed in feeds:
        (expected,) = unoptimized(model, feed)
        for run in runtimes:
            assert_same(run(result, feed)[0], expected)


def optimized(model, target="onnxruntime"):
    return strew.optimize(model, target=target, verify=False).model


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize("target", ["onnxruntime", "no-scatter"])
def test_rows_with_repeated_ids(target, reduction, static):
    feeds = [rows_feed(90, 1500, 48), rows_feed(6, 3, 48), rows_feed(1, 1, 48)][: 3 - 2 * static]
    body = f'{ROWS} y = ScatterElements<reduction = "{reduction}">(x, e, u)'
    model = build(body, feeds[0], constants=NUMBERS, static=static or {"x": [1], "u": [1]})
    assert_right_everywhere(optimized(model, target), model, *feeds)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_more_ids_times_rows_than_32_bits_hold(reduction):
    feed = rows_feed(100_000, 100_000, 1)
    body = f'{ROWS} y = ScatterElements<reduction = "{reduction}">(x, e, u)'
    model = build(body, feed, constants=NUMBERS)
    runtimes = [unoptimized, in_weakest_runtime]
    assert_right_everywhere(optimized(model, "no-scatter"), model, feed, runtimes=runtimes)


def test_runs_that_cross_blocks(monkeypatch):
    monkeypatch.setattr(sorting, "MAX_BLOCK", 5)
    feeds = [rows_feed(rows, count, 1) for rows in (1, 2, 7) for count in range(0, 40, 3)]
    model = build(f"{ROWS} y = ScatterElements(x, e, u)", feeds[1], constants=NUMBERS)
    runtimes = [in_weakest_runtime]
    assert_right_everywhere(optimized(model, "no-scatter"), model, *feeds, runtimes=runtimes)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("opset", [13, 17, 18])
@pytest.mark.parametrize(
    ("node", "index", "updates"),
    [
        ("ScatterND", (20, 1), (20, 5, 9)),
        ("ScatterND", (4, 5, 2), (4, 5, 9)),
        ("ScatterND", (3, 3), (3,)),
        ("ScatterElements<axis = 1>", (3, 8, 9), (3, 8, 9)),
    ],
)
def test_an_export_names_no_place_twice(node, index, updates, opset, static):
    feed = {"x": floats(4, 5, 9), "i": RNG.integers(-4, 4, index), "u": floats(*updates)}
    model = build(f"y = {node}(x, i, u)", feed, opset=opset, static=static or {"i": [-1]})
    graph = load_model(model)
    rewriter.lower_calls(graph, export_target("openvino"))
    runtimes = [unoptimized, in_weakest_runtime]
    assert_right_everywhere(onnx_ir.to_proto(graph), model, feed, runtimes=runtimes)


def test_division_is_exact_beyond_float32():
    feed = {"x": floats(2, 7, 3), "u": floats(2, 2, 3), "i": np.array([2**24 + 1, 2**30 + 5])}
    model = build('y = TensorScatter<mode = "circular">(x, u, i)', feed, opset=24)
    assert_right_everywhere(optimized(model, "no-scatter"), model, feed)


def test_an_integer_mean_needs_only_32_bits():
    feed = {"x": np.array([-5, 4, 1]), "i": np.array([0, 0, 1, 0]), "u": np.array([-7, -1, 9, 2])}
    result = optimized(build('y = ScatterElements<reduction = "mean">(x, i, u)', feed))
    for run in RUNTIMES:
        assert run(result, feed)[0].tolist() == [-3, 6, 1]


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [
        (1, END, 1),
        (-1, -END, -1),
        (END, 0, -2),
        (1, END, END),
        (-1, -END, -END - 1),
        (1, END, 10**9),
        (2, END, 2**31 - 1),
        (-2, -END, -(10**9)),
    ],
)
@pytest.mark.parametrize("static", [False, True])
def test_huge_slice_bounds_and_steps(start, stop, step, static):
    body = """s = Shape(x)  n = Gather(s, c0)  all = Range(c0, n, c1)
        r = Slice(all, start, stop, v0, step)  i = Unsqueeze(r, v1)  y = ScatterND(x, i, u)"""
    feed = {"x": floats(6, 2), "u": floats(len(range(6)[start:stop:step]), 2)}
    constants = NUMBERS | {"start": [start], "stop": [stop], "step": [step]}
    model = build(body, feed, constants=constants, static=static)
    result = optimized(model)
    assert_right_everywhere(result, model, feed)
    for numbers in map(onnx.numpy_helper.to_array, result.graph.initializer):
        assert (numbers.astype(np.int32) == numbers.clip(1 - 2**31, 2**31 - 1)).all()


@pytest.mark.parametrize("target", ["onnxruntime", "no-scatter"])
def test_a_graph_network_runs_in_openvino(target):
    path = MODELS / "sage.dynamo.onnx"
    result = optimized(path, target)
    feed = model_feed(path, "medium" if target == "onnxruntime" else "small")
    (expected,) = unoptimized(onnx.load(path), feed)
    np.testing.assert_allclose(in_openvino(result, feed)[0], expected, atol=1e-4)


def test_several_empty_axes_before_opset_14():
    feed = {"x": floats(0, 0, 4), "i": np.zeros((0, 0, 2), int), "u": floats(0, 0, 2)}
    model = build("y = ScatterElements<axis = 2>(x, i, u)", feed, opset=13)
    assert_right_everywhere(optimized(model, "no-scatter"), model, feed, runtimes=[unoptimized])
