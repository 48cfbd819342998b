"""`strew.optimize`: the form that each kind of scatter gets, and that it computes the same."""

import numpy as np
import onnx
import pytest
from helpers import (
    BFLOAT16,
    MODELS,
    assert_matches_ort,
    assert_same,
    build,
    model_feed,
    small_numbers,
)

import strew
from strew.checking import comparison
from strew.runtime import ort

RNG = np.random.default_rng(0)
END = 2**63 - 1
NUMBERS = {
    "c0": 0,
    "c1": 1,
    "v0": [0],
    "v1": [1],
    "v2": [2],
    "last": [-1],
    "end": [END],
    "back": [-END],
}


def floats(*shape):
    return RNG.integers(-9, 10, shape).astype("f")


def optimized(body, feed, target="onnxruntime", constants=None, runs=1, **options):
    """The result's operator counts, once it has matched the original on two threads."""
    model = build(body, feed, constants={**NUMBERS, **(constants or {})}, **options)
    result = strew.optimize(model, target=target, verify=False)
    expected, runner = ort.reference(model).run(feed), ort.reference(result.model, 2)
    for _ in range(runs):
        for actual, wanted in zip(runner.run(feed), expected, strict=True):
            assert_same(actual, wanted)
    return result.report.operators_after


def scatters(counts):
    return sum(n for op, n in counts.items() if "Scatter" in op or op == "MaxUnpool")


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "no-scatter"])
@pytest.mark.parametrize("path", sorted(MODELS.rglob("*.onnx")), ids=lambda path: path.stem)
def test_sample_model(path, target):
    original = onnx.load(path)
    result = strew.optimize(path, target=target, verify=False)
    model = result.model
    onnx.checker.check_model(model, full_check=True)
    for part in ("input", "output"):
        ours, theirs = (
            [(v.name, v.type) for v in getattr(m.graph, part)] for m in (model, original)
        )
        assert ours == theirs
    for field in ("ir_version", "producer_name", "metadata_props"):
        assert getattr(model, field) == getattr(original, field)
    assert [o.version for o in model.opset_import] == [o.version for o in original.opset_import]
    assert model.ByteSize() <= max(1.05 * original.ByteSize(), original.ByteSize() + 50_000)
    if target == "no-scatter" or path.name.startswith(
        ("slice", "select", "mask_fill", "yolo", "rotary", "swin")
    ):
        assert not scatters(result.report.operators_after) and not result.report.remaining
    runner = ort.reference(model, 1 if target == "openvino" else 2)
    for size in ("small", "medium") if target == "onnxruntime" else ("small",):
        feed = model_feed(path, size)
        expected = ort.reference(path).run(feed)
        for _ in range(2):
            assert comparison.difference(runner.output_names, expected, runner.run(feed)) is None
    assert strew.optimize(path, target=target, verify=False).model == model
    warned = any(scatter.warnings for scatter in result.report.scatters)
    assert warned == (path.parent.name == "suspect" or path.name.startswith("mixtral"))


ALL_ROWS = "s = Shape(x)  n = Gather(s, c0)  r = Range(c0, n, c1) "


@pytest.mark.parametrize(
    ("index", "reduction", "operators"),
    [
        ("i = Unsqueeze(r, v1)", "none", {"Identity"}),
        ("i = Identity(listed)", "none", {"Identity"}),
        ("b = Slice(r, last, back, v0, last)  i = Unsqueeze(b, v1)", "none", {"Slice"}),
        ("i = Unsqueeze(r, v1)", "add", {"Add"}),
        ("i = Unsqueeze(r, v1)", "mul", {"Mul"}),
        ("i = Identity(listed)", "max", {"Max"}),
    ],
)
def test_writing_everything(index, reduction, operators):
    body = f'{ALL_ROWS} {index}  y = ScatterND<reduction = "{reduction}">(x, i, u)'
    feed = {"x": floats(4, 3), "u": floats(4, 3)}
    listed = {"listed": np.arange(4)[:, None]}
    assert optimized(body, feed, constants=listed, static=True).keys() == operators
    assert not scatters(optimized(body, feed, constants=listed))


def test_writing_everything_transposed():
    grid = np.stack(np.indices((3, 4))[::-1], -1)
    feed = {"x": floats(4, 3), "u": floats(3, 4)}
    assert optimized("y = ScatterND(x, i, u)", feed, constants={"i": grid}, static=True) == {
        "Transpose": 1
    }


def test_writing_nothing():
    feed = {"x": floats(4, 3), "u": floats(0, 3)}
    empty = {"i": np.zeros((0, 1), np.int64)}
    assert optimized("y = ScatterND(x, i, u)", feed, constants=empty, static=True) == {
        "Identity": 1
    }


@pytest.mark.parametrize("count", [3, 200])
def test_a_chain_is_one_concat(count):
    feed = {"x": floats(count + 2, 3), "u": floats(1, 3)}
    order = RNG.permutation(count)
    body = " ".join(f"t{k + 1} = ScatterND(t{k}, i{k}, u)" for k in range(count))
    constants = {f"i{k}": [[row]] for k, row in enumerate(order)}
    counts = optimized(
        f"t0 = Neg(x) {body} y = Neg(t{count})", feed, constants=constants, static=True
    )
    assert counts == {"Concat": 1, "Neg": 2, "Slice": 1}


@pytest.mark.parametrize(
    "places",
    [
        [[0], [2], [5]],
        [[-1], [0], [1]],
        [[3], [3], [1]],
        [[0, 0], [1, 1], [2, 2]],
        [[row, column] for row in (1, 2, 3) for column in (0, 2)],
    ],
)
@pytest.mark.parametrize("static", [False, True])
def test_constant_indices(places, static):
    feed = {"x": floats(6, 4), "u": floats(len(places), *[4] * (len(places[0]) == 1))}
    assert not scatters(
        optimized("y = ScatterND(x, i, u)", feed, constants={"i": places}, static=static)
    )


def test_a_constant_index_out_of_range_still_fails():
    feed = {"x": floats(6, 4), "u": floats(2, 4)}
    result = strew.optimize(build("y = ScatterND(x, i, u)", feed, constants={"i": [[2], [3]]}))
    for wrong in ({**feed, "x": floats(3, 4)}, {**feed, "u": floats(3, 4)}):
        with pytest.raises(strew.StrewError):
            ort.reference(result.model).run(wrong)


MASKED = "p = NonZero(m)  i = Transpose(p)  n = Shape<end = 1>(i)  s = Concat<axis = 0>(n, three) "


@pytest.mark.parametrize("length", [5, 1, 3])
@pytest.mark.parametrize("updates", ["u = Expand(row, s)", "g = GatherND(x, i)  u = Add(g, row)"])
def test_a_mask_write_is_where(updates, length):
    feed = {"x": floats(5, 3), "m": np.arange(length) != 1, "row": floats(3)}
    body = f"{MASKED} {updates}  y = ScatterND(x, i, u)"
    counts = optimized(body, feed, constants={"three": [3]}, static={"x": [1], "row": [0]})
    assert "Where" in counts and not scatters(counts)


def test_a_cache_write_loses_its_transposes():
    body = """a = Transpose<perm = [2, 0, 1, 3]>(x)  b = Transpose<perm = [2, 0, 1, 3]>(u)
        c = Unsqueeze(i, v1)  t = ScatterND(a, c, b)  y = Transpose<perm = [1, 2, 0, 3]>(t)"""
    feed = {"x": floats(2, 3, 16, 32), "i": np.array([4, -1, 0]), "u": floats(2, 3, 3, 32)}
    assert "Transpose" not in optimized(body, feed, static={"x": [3]})


EXPANDED = "c = Unsqueeze(i, v1)  s = Shape(u)  e = Expand(c, s) "


def rows_feed(count=6000, rows=300, width=48, pattern="uniform"):
    ids = RNG.integers(-rows, rows, count)
    ids = {
        "hub": np.where(ids % 3, ids, 7),
        "equal": ids * 0,
        "distinct": RNG.permutation(count),
    }.get(pattern, ids)
    return {
        "x": floats(max(rows, ids.max(initial=0) + 1), width),
        "i": ids,
        "u": floats(count, width),
    }


def test_an_expanded_index_moves_rows_and_the_last_repeat_wins():
    assert "ScatterND" in optimized(f"{EXPANDED} y = ScatterElements(x, e, u)", rows_feed(), runs=6)


@pytest.mark.parametrize("target", ["onnxruntime", "no-scatter"])
@pytest.mark.parametrize("pattern", ["uniform", "hub", "equal", "distinct"])
@pytest.mark.parametrize("reduction", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("spelling", ["ScatterND<{}>(x, c, u)", "ScatterElements<{}>(x, e, u)"])
def test_row_reductions(spelling, reduction, pattern, target):
    feed = rows_feed(pattern=pattern)
    if reduction == "mul":
        feed["u"] = np.sign(feed["u"] + 0.5)
    else:
        feed["u"][::501] = -np.inf
    node = spelling.format(f'reduction = "{reduction}"')
    assert optimized(f"{EXPANDED} y = {node}", feed, target, runs=3)["TopK"]


@pytest.mark.parametrize("count", [0, 1, 70])
def test_row_reductions_on_small_inputs(count):
    optimized(f'{EXPANDED} y = ScatterND<reduction = "add">(x, c, u)', rows_feed(count))


def test_a_nan_under_max_is_treated_as_in_the_original():
    feed = rows_feed()
    feed["u"][::7, 3] = np.nan
    optimized(f'{EXPANDED} y = ScatterElements<reduction = "max">(x, e, u)', feed)


def test_layers_share_one_sort():
    report = strew.optimize(MODELS / "gin_pool.dynamo.onnx", verify=False).report
    assert report.operators_after["TopK"] == 2  # the edges, and the graph of each node


def test_distinct_rows_and_openvino_keep_scatternd():
    feed = rows_feed(100, pattern="distinct")
    body = 'c = Unsqueeze(i, v1)  y = ScatterND<reduction = "add">(x, c, u)'
    ids = feed.pop("i")
    assert optimized(body, feed, constants={"i": ids}) == {"ScatterND": 1, "Unsqueeze": 1}
    assert optimized(body, {**feed, "i": ids}, "openvino") == {"ScatterND": 1, "Unsqueeze": 1}


@pytest.mark.parametrize("target", ["onnxruntime", "no-scatter"])
@pytest.mark.parametrize("reduction", ["add", "mul", "min", "max", "mean"])
@pytest.mark.parametrize(
    "dtype", [np.dtype("e"), BFLOAT16, np.dtype(bool), np.dtype("i1"), np.dtype("i8")]
)
@pytest.mark.parametrize("spelling", ["ScatterND<{}>(x, c, u)", "ScatterElements<{}>(x, e, u)"])
def test_reductions_that_onnx_runtime_refuses(spelling, dtype, reduction, target):
    feed = {"x": small_numbers(RNG, (9, 3), dtype), "i": RNG.integers(0, 8, 20)}
    feed["u"] = small_numbers(RNG, (20, 3), dtype)
    node = spelling.format(f'reduction = "{reduction}"')
    model = build(f"{EXPANDED} y = {node}", feed, constants=NUMBERS)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    result = strew.optimize(model, target=target, verify=False).model
    assert result.graph.output == model.graph.output
    assert_same(ort.reference(result, 2).run(feed)[0], strew.Session(model).run(None, feed)[0])


def test_a_model_that_onnx_runtime_refuses_is_verified_against_strew():
    feed = {name: a.astype("e") if name != "i" else a for name, a in rows_feed(5).items()}
    model = build(f'{EXPANDED} y = ScatterND<reduction = "add">(x, c, u)', feed, constants=NUMBERS)
    checked = strew.optimize(model).report.verification
    assert checked.verified and "against Strew" in checked.detail


@pytest.mark.parametrize("opset", [11, 12, 13, 17])
@pytest.mark.parametrize("target", ["onnxruntime", "no-scatter"])
def test_older_opsets(opset, target):
    body = f"""{ALL_ROWS} q = Slice(r, v1, end, v0, v2)
        t = ScatterElements(x, q, u)  y = ScatterElements(t, i, u)"""
    feed = {"x": floats(7), "u": floats(3), "i": np.array([2, -1, 2])}
    assert scatters(optimized(body, feed, target, opset=opset)) == (target == "onnxruntime")


@pytest.mark.parametrize(
    ("node", "feed"),
    [
        (
            "TensorScatter(x, u, i)",
            {"x": floats(2, 5, 3), "u": floats(2, 2, 3), "i": np.array([3, 0])},
        ),
        (
            "MaxUnpool<kernel_shape = [2], strides = [2]>(x, i)",
            {"x": floats(1, 2, 2), "i": np.array([[[1, 2], [4, 7]]])},
        ),
    ],
)
def test_the_other_scatter_operators(node, feed):
    assert scatters(optimized(f"y = {node}", feed, opset=24)) == 1
    assert scatters(optimized(f"y = {node}", feed, "no-scatter", opset=24)) == 0


WRITES = """w = ScatterND({state}, first_rows, head)  t = ScatterND<reduction = "add">(w, c, u)"""


@pytest.mark.parametrize(
    "body",
    [
        f"""y = If(flag) <then_branch = a () => (float[?, ?] t) {{ {WRITES.format(state="x")} }},
            else_branch = b () => (float[?, ?] z) {{ z = Neg(x) }}>""",
        f"""y = Loop(twice, flag, x) <body = a (int64 n, bool go, float[?, ?] s)
            => (bool on, float[?, ?] t) {{ on = Identity(go)  {WRITES.format(state="s")} }}>""",
        f"""y = Scan(x, heads) <num_scan_inputs = 1, body = a (float[?, ?] s, float[?, ?] head)
            => (float[?, ?] t) {{ {WRITES.format(state="s")} }}>""",
    ],
)
@pytest.mark.parametrize("target", ["onnxruntime", "no-scatter"])
def test_subgraphs(body, target):
    feed = {**rows_feed(), "flag": np.array(True)}
    feed |= {"heads": floats(3, 2, 48)} if "Scan" in body else {"head": floats(2, 48)}
    constants = {"first_rows": [[0], [1]], "twice": 2}
    counts = optimized(f"c = Unsqueeze(i, v1) {body}", feed, target, constants, runs=4)
    assert counts["TopK"] and (target == "onnxruntime" or not scatters(counts))


def test_a_loop_whose_state_changes_rank():
    body = """y = Loop(twice, flag, x)
        <body = a (int64 n, bool go, float[] s) => (bool on, float[] t)
        { on = Identity(go)  z = Sub(s, s)  row = Gather(z, v0)
          w = ScatterND<reduction = "add">(s, top, row)  t = Unsqueeze(w, v0) }>"""
    feed = {"x": floats(3), "flag": np.array(True)}
    assert "ScatterND" not in optimized(body, feed, constants={"twice": 2, "top": [[0]]})


def test_only_functions_with_scatters_are_inlined():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[n, 4] x, float[1, 4] u) => (float[n, 4] y)
        { h = local.act(x)  y = local.outer(h, u) }
        <domain: "local", opset_import: ["": 18]>
        act (a) => (b) { b = Relu(a) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        outer (a, b) => (c) { c = local.write(a, b) }
        <domain: "local", opset_import: ["": 18]>
        write (a, b) => (c) { i = Constant<value = int64[1, 1] {0}>()  c = ScatterND(a, i, b) }""")
    result = strew.optimize(model)
    assert result.report.verification.verified and not scatters(result.report.operators_after)
    assert [function.name for function in result.model.functions] == ["act"]


@pytest.mark.parametrize("out", ["m.onnx", "other.onnx", "elsewhere/m.onnx"])
def test_external_weights_are_carried_and_not_loaded(tmp_path, monkeypatch, out):
    feed = {"x": floats(3, 64), "u": floats(1, 64)}
    constants = {"w": floats(64, 64), "v": floats(64, 32), "i": [[1]]}
    model = build(
        "h = MatMul(x, w)  t = ScatterND(h, i, u)  y = MatMul(t, v)", feed, constants=constants
    )
    expected = ort.reference(model).run(feed)
    (tmp_path / "elsewhere").mkdir()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    monkeypatch.setattr("onnx_ir.ExternalTensor._load", None)
    for _ in range(2):
        strew.optimize(tmp_path / "m.onnx").save(tmp_path / out)
    assert_same(ort.reference(tmp_path / "m.onnx").run(feed)[0], expected[0])
    if out != "m.onnx":
        (tmp_path / "m.onnx.data").unlink()
    assert_same(ort.reference(tmp_path / out).run(feed)[0], expected[0])
    assert (tmp_path / out).stat().st_size < 4000


def test_optimizing_twice_changes_nothing_more():
    once = strew.optimize(MODELS / "sage.dynamo.onnx", verify=False)
    assert (
        strew.optimize(once.model, verify=False).report.operators_after
        == once.report.operators_after
    )


def test_given_inputs_are_used_where_none_can_be_made_up():
    feed = {"x": floats(77), "u": floats(1)}
    model = build(
        "m = Reshape(x, size)  s = Softmax(m)  z = MatMul(s, x)  y = ScatterElements(z, v0, u)",
        feed,
        constants={**NUMBERS, "size": [-1, 77]},
    )
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert "--inputs" in strew.optimize(model).report.verification.detail
    assert strew.optimize(model, feed).report.verification.verified


@pytest.mark.parametrize("length", [1, 3])
def test_a_part_of_updates_that_may_be_broadcast(length):
    feed = {"x": floats(5), "v": floats(length)}
    constants = {"three": [3], "i": [0, 1, 4]}
    assert not scatters(
        optimized("u = Expand(v, three)  y = ScatterElements(x, i, u)", feed, constants=constants)
    )


@pytest.mark.parametrize(
    "updates",
    [
        "f = Reshape(m, last) c = Cast<to=7>(f) n = ReduceSum(c) u = Expand(d, n) j = Identity(i)",
        "q = NonZero(m)  j = Transpose(q)  n = Shape<end = 1>(j)  u = Slice(d, v0, n)",
    ],
)
def test_updating_masked_elements_as_the_exporters_spell_it(updates):
    body = f"""m = Less(x, t)  p = NonZero(m)  i = Transpose(p)  g = GatherND(x, i)  d = Add(g, g)
        {updates}  y = ScatterND(x, j, u)"""
    feed = {"x": floats(5, 3), "t": np.zeros((), "f")}
    assert optimized(body, feed) == {"Add": 1, "Less": 1, "Where": 1}
    assert_matches_ort(build(body, feed, constants=NUMBERS), feed)


def test_a_sum_of_integers_is_not_a_count():
    body = """m = Cast<to = 9>(k)  p = NonZero(m)  n = ReduceSum(k)  z = ConstantOfShape(n)
        y = ScatterElements(z, v0, u)"""
    feed = {"k": np.array([3, 0, 2]), "u": floats(1)}
    assert_matches_ort(build(body, feed, ["y", "p"], NUMBERS), feed)


def test_a_file_format_in_which_initializers_must_be_inputs():
    feed = {"x": floats(4, 3), "u": floats(1, 3)}
    model = build("i = Constant<value = int64[1, 1] {1}>()  y = ScatterND(x, i, u)", feed, opset=11)
    model.ir_version = 3
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    onnx.checker.check_model(strew.optimize(model).model)


def test_a_slice_of_a_flattened_tensor_that_is_empty():
    body = (
        "f = Flatten<axis = 0>(x)  s = Slice(f, v0, v1, v1)  y = ScatterElements<axis = 1>(s, i, u)"
    )
    feed = {"x": floats(1, 0, 3), "u": floats(1, 0)}
    optimized(body, feed, constants={"i": np.zeros((1, 0), np.int64)}, static={"x": [0, 2]})


def test_masked_values_from_a_tensor_as_short_as_the_mask():
    body = "p = NonZero(m)  i = Transpose(p)  u = GatherND(z, i)  y = ScatterND(x, i, u)"
    feed = {"x": floats(5, 2), "m": np.array([True, False, True]), "z": floats(3, 2)}
    optimized(body, feed, static=True)


def test_a_half_precision_model_with_float32_outputs_verifies():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18]>
        g (float[n, 16] x, int64[e, 1] ids, float[e, 16] rows) => (float[n, 16] y) {
            a = Cast<to=10>(x)  b = Cast<to=10>(rows)  c = Tanh(b)
            d = ScatterND<reduction="add">(a, ids, c)  y = Cast<to=1>(d)
        }"""
    )
    assert strew.optimize(model).report.verification.verified


def test_a_branch_keeps_its_dimension_names_to_itself():
    """Exporters give the outputs of different branches the same names for their dimensions."""
    side = "g () => (float[n] t{0}) {{ t{0} = Neg({0}) }}"
    body = "".join(
        f"""
        {x}1 = If(yes) <then_branch = {side.format(x)}, else_branch = {side.format(x)}>
        {x}2 = ScatterElements <reduction = "add"> ({x}1, i, u)
        {x}3 = Abs({x}2)
        {x}4 = ReduceSum({x}3)"""
        for x in "ab"
    )
    feed = {"a": floats(5), "b": floats(9), "i": np.array([0, 0]), "u": floats(2)}
    model = build(f"{body} y = Add(a4, b4)", feed, constants={"yes": True})
    result = strew.optimize(model, verify=False).model
    assert not [v.name for v in result.graph.value_info if 'dim_param: "n"' in str(v)]
    assert_same(ort.reference(result).run(feed)[0], ort.reference(model).run(feed)[0])


def test_positions_that_are_counted_from_a_mask_verify():
    body = """
        counts = CumSum(mask, c1)
        positions = Mul(counts, mask)
        rows = Gather(table, positions)
        y = ScatterND(rows, first, blank)"""
    feed = {"table": floats(64, 4), "mask": np.ones((2, 9), int), "blank": floats(1, 9, 4)}
    model = build(body, feed, constants={**NUMBERS, "first": [[0]]}, static=True)
    assert strew.optimize(model).report.verification.verified


def test_an_output_that_was_declared_with_the_wrong_rank():
    feed = {"x": floats(4, 3), "i": np.array([[0], [0]]), "u": floats(2, 3)}
    model = build('y = ScatterND <reduction = "add"> (x, i, u)', feed)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["n"]))
    onnx.checker.check_model(strew.optimize(model).model, full_check=True)


def test_a_choice_by_size_is_made_once():
    body = """
        rows = Transpose(x)
        written = ScatterND(rows, i, u)
        y = Transpose(written)"""
    feed = {"x": floats(16, 9), "i": np.array([[4], [1]]), "u": floats(2, 16)}
    once = strew.optimize(build(body, feed, static={"i": [1]}))
    assert once.report.operators_after["If"] == 1
    assert strew.optimize(once.model).report.operators_after == once.report.operators_after
