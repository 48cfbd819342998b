"""Valid ONNX with less common types and structure, in `Session` and in `optimize`."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_matches_ort, assert_same, build

import strew
from strew.runtime import ort

TARGETS = ["onnxruntime", "openvino", "no-scatter"]
ROWS = "float[n, 2] x, int64[e, 1] i, float[e, 2] u"
FEED = {"x": np.zeros((4, 2), "f"), "i": np.array([[1], [1]]), "u": np.float32([[1, 2], [3, -4]])}
SUM = 'ScatterND<reduction = "add">'


def assert_accepted(text, feed):
    imports = '"": 18, "ai.onnx.ml": 3, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    expected, session = ort.reference(model).run(feed), strew.Session(model)
    np.testing.assert_equal(session.run(None, feed), expected)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    ours, theirs = (
        [value.type for value in (*s.get_inputs(), *s.get_outputs())] for s in (session, theirs)
    )
    assert ours == theirs
    result = strew.optimize(model, feed).model
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    np.testing.assert_equal(ort.reference(result).run(feed), expected)


def test_a_map_output():
    assert_accepted(
        f"""g ({ROWS}) => (seq(map(int64, float)) z)
        {{ y = {SUM}(x, i, u)  z = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(y) }}""",
        FEED,
    )


def test_a_map_input():
    assert_accepted(
        f"""g ({ROWS}, map(string, float) m) => (float[n, 2] y) {{
        w = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m)
        s = {SUM}(x, i, u)  y = Mul(s, w) }}""",
        FEED | {"m": {"b": 2.0, "a": 3.0}},
    )


@pytest.mark.parametrize("body", ["b = Relu(a)", f"b = {SUM}(a, j, a)"])
def test_a_function_of_an_older_opset(body):
    assert_accepted(
        f"""g ({ROWS}) => (float[n, 2] y) {{ v = local.f(u, i)  y = {SUM}(x, i, v) }}
        <domain: "local", opset_import: ["": 16]> f (a, j) => (b) {{ {body} }}""",
        FEED,
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
@pytest.mark.parametrize("start", ["given", "absent"])
def test_a_cache_of_a_narrow_type(dtype, start, target):
    dtype = np.dtype(getattr(ml_dtypes, dtype))
    x, u = np.arange(8).reshape(1, 4, 2).astype(dtype), np.array([[[7, 5]]]).astype(dtype)
    if "e5m2" in dtype.name:
        x[0, 3] = np.inf, -0.0
    feed = {"x": x, "u": u} | ({"p": np.array([2])} if start == "given" else {})
    model = build(f"y = TensorScatter({', '.join(feed)})", feed, opset=24, static=True)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    result = strew.optimize(model, feed, target)
    onnx.checker.check_model(result.model, full_check=True)
    assert target != "no-scatter" or not result.report.remaining
    expected = x.copy()
    expected[:, 2 * (start == "given")] = u
    assert_same(strew.Session(result.model).run(None, feed)[0].view("u1"), expected.view("u1"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("reduction", ["none", "add", "mul"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_complex_numbers(reduction, is_constant, target):
    feed = {"x": FEED["x"] + 1j, "u": FEED["u"] * 1j}
    ids = {"i": FEED["i"]}
    feed, constants = (feed, ids) if is_constant else (feed | ids, None)
    body = f'y = ScatterND<reduction = "{reduction}">(x, i, u)'
    model = build(body, feed, constants=constants, static={"i": [1]})
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    result = strew.optimize(model, target=target, verify=False).model
    onnx.checker.check_model(result, full_check=True)
    assert_same(*(strew.Session(m).run(None, feed)[0] for m in (result, model)))


@pytest.mark.parametrize(("low", "high"), [(np.nan, 2), (0, np.nan), (np.nan, np.nan), (2, 1)])
def test_clip_ignores_a_limit_that_is_nan(low, high):
    feed = FEED | {"u": np.float32([[np.nan, -np.inf], [3, -4]]), "i": np.array([[0], [2]])}
    feed |= {"low": np.array(low, "f"), "high": np.array(high, "f")}
    body = "v = Clip(u, low, high)  y = ScatterND(x, i, v)"
    assert_matches_ort(build(body, feed, static={"i": [1]}), feed)


@pytest.mark.parametrize("step", [2**63 - 1, -(2**63), 2**31 - 1, 2, -3])
def test_a_slice_step_that_only_a_run_shows(step):
    body = """r = Slice(i, start, stop, axis, step)  v = Slice(u, start, stop, axis, step)
        y = ScatterND(x, r, v)"""
    feed = FEED | {"step": np.array([step])}
    constants = {"start": [1], "stop": [9 if step > 0 else -9], "axis": [0]}
    model = build(body, feed, constants=constants, static={"i": [1], "step": [0]})
    assert_matches_ort(model, feed)
    result = strew.optimize(model, target="no-scatter", verify=False).model
    assert_same(*(ort.reference(m).run(feed)[0] for m in (result, model)))
