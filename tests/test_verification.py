"""Verification tells different models apart, passes equal ones, and says when it cannot tell."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import MODELS, build

import strew
from strew.checking import comparison
from strew.checking.rounding import Sensitivity
from strew.checking.spreads import POSITIVE, USUAL, WIDE
from strew.optimizer import verification
from strew.optimizer.subjects import Subject
from strew.runtime import ort

RNG = np.random.default_rng(0)


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(f"{header} g {text}")


def verify(template, first, second, inputs=None, opset=18):
    """Two models that differ in what stands for `@`."""
    a, b = (parse(template.replace("@", part), opset) for part in (first, second))
    return verification.verify(Subject.of("a", a), Subject.of("b", b), inputs, is_rewrite=False)


FLOATS = "(float[N] x) => (float[K] y)"
INTEGERS = "(int64[N] x) => (int64[N] y)"
HALF = "h = Cast<to=10>(x)"
DIFFERENT = {
    "all NaN": (FLOATS + "<float c = {100}> { d = Sub(x, c)  y = @(d) }", "Sqrt", "Log"),
    "far below": (FLOATS + "<float c = {-5e7}> { d = Sub(c, x)  y = @(d) }", "Sqrt", "Log"),
    "a window": (FLOATS + "<float c = {300}> { d = Sub(x, c)  y = @(d) }", "Asin", "Acos"),
    "all must be valid": (
        FLOATS + "<float c = {50}> { d = Sub(x, c)  e = @(d)  y = ReduceSum(e) }",
        "Sqrt",
        "Log",
    ),
    "infinite": (FLOATS + "<float c = {@}> { d = Add(x, c)  y = Exp(d) }", "200", "201"),
    "empty": (
        FLOATS + "<float c = {100}> { m = Greater(x, c)  k = Compress(x, m)  y = @(k) }",
        "Identity",
        "Neg",
    ),
    "a count": (
        """(float[N] x) => (int64 y) <float c = {@}> {
            m = Greater(x, c)  k = Compress(x, m)  y = Size(k) }""",
        "700",
        "800",
    ),
    "constant": (
        FLOATS + "<float c = {900}> { d = Sub(x, c)  r = Relu(d)  y = @(r) }",
        "Abs",
        "Neg",
    ),
    "partly NaN": (
        FLOATS + "<float c = {500}> { d = Sub(x, c)  r = @(d)  y = Concat<axis=0>(x, r) }",
        "Sqrt",
        "Log",
    ),
    "a bound": (FLOATS + "<float c = {6}> { r = Relu(x)  y = @ }", "Abs(r)", "Min(r, c)"),
    "two bounds": (FLOATS + "<float c = {@}> { y = Min(x, c) }", "2000", "2100"),
    "a tie": (
        "(float[N] x) => (bool[N] y) <float c = {0.3}> { y = @(x, c) }",
        "Less",
        "LessOrEqual",
    ),
    "a square": (INTEGERS + "{ y = @ }", "Identity(x)", "Mul(x, x)"),
    "a sign": (INTEGERS + "{ y = @(x) }", "Identity", "Abs"),
    "a scalar": ("(int64 x) => (int64 y) { y = @ }", "Identity(x)", "Mul(x, x)"),
    "one element": ("(int64[1] x) => (int64[1] y) { y = @ }", "Identity(x)", "Mul(x, x)"),
    "a byte": (INTEGERS + "{ b = Cast<to=@>(x)  y = Cast<to=7>(b) }", "3", "6"),
    "a token": (
        INTEGERS + "<int64 c = {@}> { m = Equal(x, c)  y = Cast<to=7>(m) }",
        "5025",
        "5026",
    ),
    "mostly overwritten": (
        """(float[N, 2, 2] x, int64[E, 1] i) => (float[N, 2, 2] y)
            <int64[2] row = {2, 2}, float one = {1}> { n = Shape<end = 1>(i)
            s = Concat<axis = 0>(n, row)  ones = Expand(one, s)  a = @(x)
            y = ScatterND(a, i, ones) }""",
        "Identity",
        "Neg",
    ),
    "a slice": (
        """(float[N] x, int64[1] start, int64[1] end) => (float[K] y) {
            s = Slice(x, start, end)  y = @(s) }""",
        "Identity",
        "Neg",
    ),
    "beside float16": (
        f"(float[N] x) => (float[N] y, float16[N] h) <float c = {{@}}> {{ y = Mul(x, c) {HALF} }}",
        "1",
        "1.003",
    ),
    "after one rounding": (
        FLOATS + f"<float c = {{@}}> {{ {HALF}  w = Cast<to=1>(h)  y = Mul(w, c) }}",
        "1",
        "1.03",
    ),
    "a widened input": (
        "(float16[N] x) => (float[N] y) <float c = {@}> { w = Cast<to=1>(x)  y = Mul(w, c) }",
        "1",
        "1.02",
    ),
    "the shape of float16": (
        FLOATS + f"<float c = {{@}}> {{ {HALF}  s = Shape(h)  e = Expand(c, s)  y = Mul(x, e) }}",
        "1",
        "1.003",
    ),
    "beside a random output": (
        "(float[N] x) => (float[N] r, float[N] y) { r = RandomNormalLike(x)  y = @(x) }",
        "Abs",
        "Neg",
    ),
    "a map": (
        """(float[N, 2] x) => (seq(map(int64, float)) y) {
            a = @(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(a) }""",
        "Abs",
        "Relu",
    ),
    "a sequence": (
        "(float[N] x) => (seq(float[N]) y) { a = @(x)  y = SequenceConstruct(x, a) }",
        "Abs",
        "Relu",
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_different_models_differ(name):
    with pytest.raises(strew.MismatchError, match="output 'y'"):
        verify(*DIFFERENT[name])


@pytest.mark.parametrize("name", [name for name in DIFFERENT if "random" not in name])
def test_a_model_equals_itself(name):
    template, first, _ = DIFFERENT[name]
    checked = verify(template, first, first)
    assert checked.verified, checked.detail


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Abs(x)  b = Add(a, one)  n = Neg(b)  y = Sqrt(n)", "was always NaN or infinite"),
        ("m = Less(x, x)  y = Compress(x, m)", "was always empty"),
        ("z = Sub(x, x)  y = Add(z, one)", "never changed with the inputs"),
        ("y = RandomNormalLike<seed = @>(x)", "is random"),
    ],
)
@pytest.mark.parametrize("inputs", [None, {"x": np.float32([1, 2, 3])}])
def test_an_output_that_shows_nothing_is_named(body, cause, inputs):
    template = f"""(float[N] x) => (float[N] fine, float[K] y) <float one = {{1}}> {{
        fine = Neg(x)  {body} }}"""
    checked = verify(template, "1.0", "2.0", inputs)
    assert not checked.verified and f"output 'y' {cause}" in checked.detail
    assert "fine" not in checked.detail


@pytest.mark.parametrize(
    "body",
    [
        "y = Constant<value = float[1] {3}>()",
        "s = Shape(x)  y = Cast<to=1>(s)",
        "s = Shape(x)  y = ConstantOfShape<value = float[1] {-inf}>(s)",
        "z = Constant<value = int64[1] {0}>()  y = Slice(x, z, z)",
    ],
)
def test_an_output_that_no_input_could_move_verifies(body):
    assert strew.optimize(parse(f"{FLOATS} {{ {body} }}")).report.verification.verified


def test_a_pass_on_the_given_inputs_counts_when_others_give_random_results():
    template = """(float[N] x, float level) => (float[N] y) {
        r = RandomNormalLike<seed = @>(x)  n = Mul(r, level)  y = Add(x, n) }"""
    given = {"x": np.float32([1, 2, 3]), "level": np.float32(0)}
    checked = verify(template, "1.0", "2.0", given)
    assert checked.verified and "On other inputs, output 'y' is random" in checked.detail


def test_given_inputs_count_where_no_others_move_an_output():
    template = """(int64[N] x) => (bool y) <int64 key = {7777777}, int64 rest = {@}> {
        m = Mod(x, key)  s = Mul(m, m)  r = Mod(s, key)  top = ReduceMax<keepdims=0>(r)
        y = Equal(top, rest) }"""
    rest = str(123456**2 % 7777777)
    assert "never changed" in verify(template, rest, rest).detail
    assert verify(template, rest, rest, {"x": np.array([123456])}).verified


@pytest.mark.parametrize(
    "body",
    [
        "n = Mul(k, big)  y = Expand(x, n)",
        """n = Mul(k, big)  y = Loop(n, , x) <body = b (int64 i, bool c, float[1] s)
            => (bool d, float[1] t) { d = Identity(c)  t = Add(s, x) }>""",
    ],
)
def test_inputs_that_decide_a_size_stay_small(body, monkeypatch):
    seen, run = [], ort.Runner.run
    monkeypatch.setattr(ort.Runner, "run", lambda s, feed: seen.append(feed["k"]) or run(s, feed))
    text = f"(float[1] x, int64[1] k) => (float[K] y) <int64 big = {{1000}}> {{ {body} }}"
    assert verify(text, "", "").verified
    assert 1 < np.max(seen) <= 4


NARROW = {"float8e4m3fn": ml_dtypes.float8_e4m3fn, "int4": ml_dtypes.int4, "complex64": "F"}


@pytest.mark.parametrize("name", NARROW)
def test_types_that_onnx_runtime_has_no_kernel_for(name):
    template = f"""({name}[1,4,2] x, {name}[1,1,2] u, {name}[1,1,2] v, int64[1] p)
        => ({name}[1,4,2] y) {{ y = TensorScatter(x, @, p) }}"""
    checked = verify(template, "u", "u", opset=24)
    assert checked.verified and "against Strew" in checked.detail
    with pytest.raises(strew.MismatchError):
        verify(template, "u", "v", opset=24)


def test_a_model_that_nothing_can_run_is_not_verified():
    given = {"x": np.ones(2, ml_dtypes.int4)}
    checked = verify("(int4[2] x) => (int4[2] y) { y = Identity(x) }", "", "", given, 24)
    assert not checked.verified and "cannot be run" in checked.detail


@pytest.mark.parametrize(
    "dtype", ["uint8", "uint64", "int4", "uint4", "float16", "float8_e8m0fnu", "float4_e2m1fn", "F"]
)
def test_made_up_numbers_fit_their_type(dtype):
    for spread in (USUAL, POSITIVE, WIDE):
        numbers = spread.draw(np.dtype(dtype), (200,), RNG)
        assert numbers.dtype == dtype and np.isfinite(comparison.elements(numbers)).all()
        assert len(np.unique(comparison.elements(numbers))) > 1
        assert spread.draw(np.dtype(dtype), (), RNG).shape == ()
    assert dtype != "F" or numbers.imag.any()


def test_a_map_holds_float32():
    assert comparison.difference(["y"], [[{0: 1.0}]], [[{0: 1.000001}]]) is None
    assert "other keys" in comparison.difference(["y"], [[{0: 1.0}]], [[{1: 1.0}]])


def test_an_output_that_cancels_verifies_and_a_wrong_one_does_not():
    body = """
        ones = Shape(x)
        wide = Expand(i, ones)
        sums = ScatterElements <reduction = "add"> (zeros, wide, x)
        by_rows = ReduceSum(sums, v0)
        at_once = ReduceSum(x, v0)
        y = Sub(by_rows, at_once)"""
    large = {"x": RNG.standard_normal((9000, 64), "f"), "i": RNG.integers(0, 7, (9000, 1))}
    constants = {"v0": [0], "zeros": np.zeros((7, 64), "f")}
    model = build(body, large, constants=constants, static={"x": [1], "i": [1]})
    assert strew.optimize(model, large).report.verification.verified
    assert_is_no_rounding(model, large, lambda right: right + 0.1)


def test_floats_that_are_indices_are_not_noise():
    feed = {"x": RNG.standard_normal((50, 4), "f"), "at": RNG.integers(0, 50, 200).astype("f")}
    model = build("i = Cast <to = 7> (at) y = Gather(x, i)", feed)
    assert_is_no_rounding(model, feed, lambda right: right * 1.01)


def assert_is_no_rounding(model, feed, spoil):
    runner = ort.reference(model)
    (right,) = runner.run(feed)
    sensitivity = Sensitivity(lambda nudged: runner.run(nudged)[0], feed, right)
    differs = comparison.differing(right, spoil(right), 0, sensitivity.noise())
    assert differs.any() and not sensitivity.explains(spoil(right), differs, is_mixed=False)


@pytest.mark.parametrize(
    "tail",
    [
        "a = Abs(s)  n = Add(a, tiny)  q = Div(s, n)  y = Cast<to=1>(q)",
        "p = Softmax(s)  y = Cast<to=1>(p)",
        "k = ArgMax<axis=1>(s)  y = Cast<to=1>(k)",
    ],
)
@pytest.mark.parametrize("code", [1, 10])
def test_magnified_rounding_is_no_mismatch(tail, code):
    model = parse(f"""(float[N,64] x, int64[E,1] i, float[E,64] u) => (float[N,K] y)
        <float small = {{1e-4}}> {{ tiny = Cast<to={code}>(small)
        b = Cast<to={code}>(x)  c = Cast<to={code}>(u)  t = Tanh(c)
        s = ScatterND<reduction="add">(b, i, t)  {tail} }}""")
    assert strew.optimize(model).report.verification.verified


@pytest.mark.parametrize("name", ["gat.legacy", "gin_pool.dynamo", "maxunpool.dynamo"])
@pytest.mark.parametrize("target", ["onnxruntime", "no-scatter"])
def test_networks_verify(name, target):
    assert strew.optimize(MODELS / f"{name}.onnx", target=target).report.verification.verified
