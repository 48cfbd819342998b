"""What a session promises besides right values: its plan, its memory, threads and forks."""

import gc
import multiprocessing
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import (
    BFLOAT16,
    MODELS,
    assert_matches_ort,
    assert_same,
    build,
    kernels,
    model_feed,
    run,
)

import strew
from strew.backends.cpu import jit
from strew.backends.cpu.memory import Memory
from strew.runtime import ort, plan

RNG = np.random.default_rng(0)
SAGE = MODELS / "sage.dynamo.onnx"
ROWS = {
    "x": np.zeros((50, 64), "f"),
    "i": RNG.integers(0, 50, (20_000, 1)),
    "u": np.ones((20_000, 64), "f"),
}
COUNTS = np.repeat(np.bincount(ROWS["i"].ravel()), 64).reshape(50, 64).astype("f")


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_the_interface_is_onnx_runtimes():
    ours, theirs = strew.Session(SAGE), ort.reference(SAGE)._session
    for method in ("get_inputs", "get_outputs"):
        for mine, other in zip(getattr(ours, method)(), getattr(theirs, method)(), strict=True):
            assert (mine.name, mine.type, mine.shape) == (other.name, other.type, other.shape)


def test_a_path_bytes_and_a_proto_are_the_same_model():
    path = MODELS / "gat.legacy.onnx"
    proto, feed = onnx.load(path), model_feed(path)
    results = [
        strew.Session(m).run(None, feed)[0] for m in (path, str(path), path.read_bytes(), proto)
    ]
    assert len({result.tobytes() for result in results}) == 1
    assert proto == onnx.load(path)


def test_a_model_with_nothing_to_gain_is_one_call():
    feed = {"ids": RNG.integers(0, 9, (2, 5))}
    body = "e = Gather(table, ids)  h = MatMul(e, w)  t = Gather<axis = 1>(h, zero)  y = Relu(t)"
    model = build(body, feed, constants={"table": floats(9, 32), "w": floats(32, 32), "zero": 0})
    assert assert_matches_ort(model, feed).describe() == [
        "ONNX Runtime: Gather, MatMul, Gather, Relu"
    ]


def test_gather_weight_and_scatter_are_one_loop():
    feed = {
        "x": floats(6, 8),
        "J": RNG.integers(0, 6, 9),
        "I": RNG.integers(0, 6, 9),
        "w": floats(9),
    }
    body = """m = Gather(x, J)  c = Unsqueeze(w, one)  v = Mul(c, m)  t = Unsqueeze(I, one)
        s = Shape(v)  e = Expand(t, s)  out = ScatterElements<reduction = "add">(x, e, v)"""
    model = build(body, feed, ["out"], {"one": [1]}, static=True)
    assert assert_matches_ort(model, feed).describe() == ["out[I[i], j] += w[i] * x[J[i], j]"]


def test_a_buffer_filled_level_by_level_is_allocated_once(monkeypatch):
    feed = {f"u{k}": floats(3, 8, 7, 7) for k in range(4)}
    feed |= {f"i{k}": np.arange(k, 12, 4)[:, None] for k in range(4)}
    writes = " ".join(f"b{k + 1} = ScatterND(b{k}, i{k}, u{k})" for k in range(4))
    static = {f"i{k}": [1] for k in range(4)}
    model = build(
        f"b0 = ConstantOfShape(size) {writes}", feed, ["b4"], {"size": [12, 8, 7, 7]}, static=static
    )
    shapes = []
    empty = Memory.empty
    monkeypatch.setattr(
        Memory, "empty", lambda self, shape, t: shapes.append(shape) or empty(self, shape, t)
    )
    assert_matches_ort(model, feed)
    assert shapes == [(12, 8, 7, 7)]


def test_results_are_never_reused():
    session = strew.Session(
        build('y = ScatterND<reduction = "add">(x, i, u)', ROWS, static={"i": [1]})
    )
    feed = {**ROWS, "x": np.zeros((500, 64), "f")}
    kept = [session.run(None, {**feed, "u": feed["u"] * k})[0][:50].T for k in range(80)]
    for k, view in enumerate(kept):
        assert_same(view.T, COUNTS * k)


def test_outputs_that_are_inputs_constants_or_repeats_are_copies():
    feed = {"x": floats(4), "i": np.array([1]), "u": floats(1)}
    body = (
        "y = ScatterElements(x, i, u)  twin = Identity(y)  s = Sin(c)  z = ScatterElements(s, i, u)"
    )
    session = strew.Session(build(body, feed, ["x", "c", "y", "twin", "z"], {"c": floats(4)}))
    first = session.run(None, feed)
    expected = [result.copy() for result in first]
    for position, result in enumerate(first):
        assert not any(np.shares_memory(result, other) for other in (feed["x"], *first[:position]))
        result[:] = 0
    for actual, wanted in zip(session.run(None, feed), expected, strict=True):
        assert_same(actual, wanted)
    assert_same(session.run(None, {**feed, "i": np.array([0])})[4][1], np.sin(expected[1][1]))


def test_any_strides_byte_order_and_lists():
    x = floats(6, 8)
    session = strew.Session(build("y = Gather(x, i)", {"x": x, "i": np.array([1])}))
    frozen = np.broadcast_to(x[:1], x.shape)
    for given in (x[::-1, ::2], np.asfortranarray(x), frozen, x.astype(">f4"), x.tolist()):
        assert_same(
            session.run(None, {"x": given, "i": [5, -1, 0]})[0], np.float32(given)[[5, -1, 0]]
        )


@pytest.mark.parametrize("reduction", ["add", "none"])
@pytest.mark.parametrize(
    "body",
    [
        """y = If(flag) <then_branch = a () => (float[?, ?] t) {{ t = {write}(x, i, u) }},
            else_branch = b () => (float[?, ?] e) {{ e = Identity(x) }}>""",
        """y = Loop(once, flag, x)
            <body = a (int64 n, bool go, float[?, ?] s) => (bool on, float[?, ?] t)
            {{ on = Identity(go)  t = {write}(s, i, u) }}>""",
    ],
)
def test_a_scatter_in_a_subgraph_cannot_race(body, reduction):
    feed = {**ROWS, "u": RNG.integers(0, 9, (20_000, 64)).astype("f"), "flag": np.array(True)}
    text = body.format(write=f'ScatterND<reduction = "{reduction}">')
    assert_matches_ort(build(text, feed, constants={"once": 1}, static={"i": [1]}), *[feed] * 8)


def test_ranks_that_only_a_run_shows():
    model = build('t = ScatterND<reduction = "add">(x, i, u)  y = Floor(t)', ROWS)
    for declared in model.graph.input:
        declared.type.tensor_type.ClearField("shape")
    flat = {"x": np.zeros(3, "f"), "i": np.array([[1], [1]]), "u": np.ones(2, "f")}
    pairs = {"x": np.zeros((2, 2), "f"), "i": np.array([[1, 0], [1, 0]]), "u": np.ones(2, "f")}
    assert_matches_ort(model, ROWS, flat, pairs, ROWS)


def test_operators_of_other_domains_keep_the_fusion():
    feed = {"x": floats(6, 8), "j": RNG.integers(0, 6, 9), "i": RNG.integers(0, 6, (9, 1))}
    body = (
        'h = com.microsoft.FastGelu(x)  m = Gather(h, j)  y = ScatterND<reduction = "add">(h, i, m)'
    )
    session = assert_matches_ort(build(body, feed, static={"i": [1]}), feed)
    assert kernels(session) == ["y[i[i, 0], j] += h[j[i], j]"]


def test_local_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[n, 64] x, int64[e, 1] i, float[e, 64] u) => (float[n, 64] y)
        { y = local.add(x, i, u) }
        <domain: "local", opset_import: ["": 18]>
        add (a, b, c) => (d) { d = ScatterND<reduction = "add">(a, b, c) }""")
    assert_same(strew.Session(model).run(None, ROWS)[0], COUNTS)


def test_an_opset_that_onnx_runtime_refuses():
    feed = {"x": np.float32([[2], [4]]), "i": np.int32([[0], [0]]), "u": np.float32([[5], [8]])}
    body = 't = ScatterND<reduction = "mean">(x, i, u)  y = Gemm<transA = 1>(t, t)'
    newest = onnx.defs.onnx_opset_version()
    assert_same(run(body, feed, opset=newest, static={"i": [1]})[0], np.float32([[5 * 5 + 4 * 4]]))


def test_old_opsets():
    feed = {"x": floats(4, 3), "i": np.int32([[3, 1, 0]]), "u": floats(2, 3)}
    body = (
        "s = Slice<starts = [1], ends = [9]>(u)  t = Scatter(x, i, s)  y = Unsqueeze<axes = [0]>(t)"
    )
    assert_matches_ort(build(body, feed, opset=9), feed)


@pytest.mark.parametrize("dtype", [BFLOAT16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.float16])
def test_narrow_types_cross_between_the_runtimes(dtype):
    cache, update = np.zeros((2, 4, 3), "f"), np.float32(RNG.integers(-4, 5, (2, 2, 3)))
    feed = {"cache": cache.astype(dtype), "u": update, "at": np.array([3, 0])}
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    body = f"""f = Floor(u)  n = Cast<to = {code}>(f)
        t = TensorScatter<mode = "circular">(cache, n, at)
        w = Cast<to = 1>(t)  y = Floor(w)"""
    cache[0, [3, 0]], cache[1, :2] = update
    assert_same(run(body, feed, opset=24)[0], cache)


def test_strings_stay_in_onnx_runtime():
    feed = {"x": np.array(["a", "b"], object), "i": np.array([[1]]), "u": np.array(["é"], object)}
    assert run("y = ScatterND(x, i, u)", feed)[0].tolist() == ["a", "é"]


def test_an_initializer_that_is_also_an_input_can_be_overridden():
    feed = {"x": floats(4), "i": np.array([1])}
    session = strew.Session(build("y = Gather(x, i)", feed, constants={"i": [2]}))
    assert [declared.name for declared in session.get_inputs()] == ["x"]
    assert_same(session.run(None, {"x": feed["x"]})[0], feed["x"][[2]])
    assert_same(session.run(None, feed)[0], feed["x"][[1]])


TIED = """a = MatMul(x, w)  b = ScatterElements(a, i, u)  c = MatMul(b, w)
    d = ScatterElements(c, i, u)  y = MatMul(d, other)"""


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_held_once(tmp_path, monkeypatch, external):
    feed = {"x": floats(3, 64), "i": np.array([[1] * 64]), "u": floats(1, 64)}
    path = tmp_path / "tied.onnx"
    model = build(TIED, feed, constants={"w": floats(64, 64), "other": floats(64, 64)})
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    models, read = [], plan.read
    monkeypatch.setattr(plan, "read", lambda m: models.append(weakref.ref(m.graph[0])) or read(m))
    session = assert_matches_ort(path, feed, tolerance=1e-4)
    gc.collect()
    assert models[0]() is None
    steps = [step for step, *_ in session._plan._chain.links]
    shared = [step._session._borrowed for step in steps if hasattr(step, "_session")]
    assert [len(values) for values in shared] == [1, 1, 0]
    assert shared[0][0].data_ptr() == shared[1][0].data_ptr()


def test_many_threads_at_once():
    session = strew.Session(SAGE, 2)
    feeds = [model_feed(SAGE, size, seed) for seed in range(3) for size in ("small", "medium")]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0], feeds * 8))
    for feed, result in zip(feeds * 8, results, strict=True):
        assert_same(result, session.run(None, feed)[0])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_fork_while_another_thread_runs():
    sessions = [strew.Session(SAGE, 2)]
    feed = model_feed(SAGE, "medium")
    stop = threading.Event()
    (expected,) = sessions[0].run(None, feed)

    def keep_running():
        while not stop.is_set():
            sessions[0].run(None, feed)

    def child():
        assert_same(sessions.pop().run(None, feed)[0], expected)
        gc.collect()
        assert_same(strew.Session(SAGE, 2).run(None, feed)[0], expected)

    busy = threading.Thread(target=keep_running)
    busy.start()
    try:
        for _ in range(4):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            assert process.exitcode == 0
    finally:
        stop.set()
        busy.join()


def test_importing_strew_loads_nothing_heavy():
    code = (
        "import sys, strew; print(*{'numpy', 'onnx', 'onnxruntime', 'llvmlite'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_an_extent_that_onnx_infers_wrongly_is_not_assumed():
    feed = {"a": floats(1, 3), "b": floats(4, 3), "i": np.array([-1]), "u": floats(1)}
    body = """e = Einsum<equation = "ij,ij->i">(a, b)  s = Shape(e)  z = ConstantOfShape(s)
        y = ScatterElements(z, i, u)"""
    assert_matches_ort(build(body, feed), feed)


def test_the_steps_of_an_unrolled_loop_share_their_kernels():
    feed = {"t0": floats(40, 5)}
    steps = (
        f"r{k} = Gather(t{k}, i{k})  n{k} = Neg(r{k})  t{k + 1} = ScatterND(t{k}, j{k}, n{k})"
        for k in range(39)
    )
    places = {f"i{k}": [k] for k in range(39)} | {f"j{k}": [[k + 1]] for k in range(39)}
    before = jit.Compiled.count
    assert_matches_ort(build(" ".join(steps), feed, ["t39"], places, static={"t0": [1]}), feed)
    assert jit.Compiled.count - before < 10


def test_a_model_and_weights_that_are_links_into_a_cache(tmp_path):
    feed = {"i": np.array([2, 0])}
    model = build("y = Gather(w, i)", feed, constants={"w": (weight := floats(64, 64))})
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    path = tmp_path / "snapshot" / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data")
    for number, link in enumerate(list(path.parent.iterdir())):
        link.symlink_to(link.rename(tmp_path / "blobs" / str(number)))
    assert_same(strew.Session(path).run(None, feed)[0], weight[[2, 0]])
    strew.optimize(path).save(tmp_path / "out.onnx")
    assert_same(strew.Session(tmp_path / "out.onnx").run(None, feed)[0], weight[[2, 0]])


def test_a_sparse_initializer():
    feed = {"i": np.array([1, 0])}
    model = build("y = Gather(w, i)", feed)
    parts = (
        onnx.numpy_helper.from_array(np.float32([5]), "w"),
        onnx.numpy_helper.from_array(np.array([3])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 2]))
    assert_same(strew.Session(model).run(None, feed)[0], np.float32([[0, 5], [0, 0]]))


def test_a_half_precision_reduction_in_a_subgraph():
    feed = {
        "x": np.zeros(2, "e"),
        "i": np.array([1, 1]),
        "u": np.ones(2, "e"),
        "flag": np.array(True),
    }
    body = """y = If(flag) <else_branch = b () => (float16[?] e) { e = Identity(x) }, then_branch =
        a () => (float16[?] t) { t = ScatterElements<reduction = "add">(x, i, u) }>"""
    assert_same(run(body, feed)[0], np.float16([0, 2]))
