"""No command or save harms a file other than its output, or loses a part of the model."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from helpers import MODELS, assert_same

import strew
from strew import files
from strew.commands.main import main
from strew.runtime import ort

RECORDED = Path(__file__).parent / "recorded"
FEED = {"x": np.eye(4, 32, dtype="f"), "i": np.array([[1], [3]]), "u": np.ones((2, 32), "f")}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "local": 1]> {text}')


def layer(path, weights=None, seed=0):
    model = parse("""g (float[N,32] x, int64[E,1] i, float[E,32] u) => (float[N,32] y) {
        a = MatMul(x, w)  y = ScatterND(a, i, u) }""")
    weight = np.random.default_rng(seed).standard_normal((32, 32), "f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=bool(weights), location=weights)
    return result(path)


def result(path):
    return ort.reference(path).run(FEED)[0]


def optimize(seed, out):
    """Writes a model with external weights, and gives what it should compute."""
    shutil.rmtree("sources", ignore_errors=True)
    expected = layer("sources/m.onnx", "m.onnx.data", seed)
    strew.optimize("sources/m.onnx", verify=False).save(out)
    return expected


class Layer(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.w = torch.nn.Parameter(torch.arange(1024.0).reshape(32, 32) + seed)

    def forward(self, x, i, u):
        return (x @ self.w).index_copy(0, i[:, 0], u)


def export(seed, out):
    module, args = Layer(seed).eval(), tuple(map(torch.from_numpy, FEED.values()))
    strew.torch.export(module, args, out, verify=False, verbose=False)
    return module(*args).detach().numpy()


def listing():
    return sorted(path.name for path in Path().iterdir() if path.name != "sources")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def mode(path):
    return Path(path).stat().st_mode & 0o777


def assert_refused(*arguments):
    before = contents()
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == 1 and "would overwrite" in done.output
    assert contents() == before


@pytest.mark.parametrize("out", ["in.npz", "w.bin", "./w.bin", "link"])
def test_a_command_spares_its_inputs_and_weights(out):
    layer("m.onnx", "w.bin")
    np.savez("in.npz", **FEED)
    Path("link").symlink_to("w.bin")
    assert_refused("optimize", "m.onnx", out, "--inputs", "in.npz")
    assert_refused("run", "m.onnx", "--inputs", "in.npz", "--outputs", out)


@pytest.mark.parametrize(
    ("model", "out"),
    [
        ("layers.json", "layers.json"),
        ("layers.json", "layers.pdiparams"),
        ("layers.pdiparams", "layers.json"),
        (".", "layers.pdiparams"),
        ("flow", "flow/model.mlir"),
        ("flow/model.mlir", "flow/program.0.weight/out"),
        ("flow", "flow/program.0.weight/meta"),
    ],
)
def test_a_framework_s_program_is_spared(model, out):
    for suffix in ("json", "pdiparams"):
        shutil.copy(RECORDED / "paddle" / f"layers.{suffix}", ".")
    shutil.copytree(RECORDED / "oneflow" / "sequence", "flow")
    assert_refused("optimize", model, out)
    assert_refused("run", model, "--outputs", out)
    optimized = strew.optimize(model, verify=False)
    with pytest.raises(strew.InputError, match="would overwrite"):
        optimized.save(out)
    for _ in range(2):
        optimized.save("flow/out.onnx")


def test_a_save_spares_weights_that_the_result_no_longer_needs():
    layer("m.onnx", "w.bin")
    model = onnx.load("m.onnx", load_external_data=False)
    model.graph.node[1].input[0] = "x"
    onnx.save(model, "m.onnx")
    with pytest.raises(strew.InputError, match="the model's weights"):
        strew.optimize("m.onnx", verify=False).save("w.bin")


def test_a_save_notices_that_its_weights_have_changed():
    optimize(0, "a.onnx")
    optimized = strew.optimize("a.onnx", verify=False)
    optimize(1, "a.onnx")
    with pytest.raises(strew.ModelError, match="have changed"):
        optimized.save("b.onnx")


@pytest.mark.parametrize("write", [optimize, export])
def test_another_model_s_data_file_is_spared_and_modes_are_kept(write):
    other = layer("other.onnx", "out.onnx.data", seed=9)
    Path("out.onnx").touch(0o600)
    for seed in range(2):
        expected = write(seed, "out.onnx")
        assert_same(result("out.onnx"), expected)
        assert listing() == ["other.onnx", "out.onnx", "out.onnx.1.data", "out.onnx.data"]
        assert mode("out.onnx") == mode("out.onnx.1.data") == 0o600
    assert_same(result("other.onnx"), other)


def test_a_file_of_unknown_origin_is_spared():
    Path("out.onnx.data").write_text("notes")
    assert_same(optimize(0, "out.onnx"), result("out.onnx"))
    assert Path("out.onnx.data").read_text() == "notes"


def test_a_model_that_has_lost_its_weights_gets_no_others():
    optimize(0, "out.onnx")
    Path("out.onnx").rename("old.onnx")
    Path("out.onnx.data").rename("old.onnx.data")
    optimize(1, "out.onnx")
    assert not Path("out.onnx.data").exists()


def test_saving_again_keeps_the_names():
    for seed in (0, 0, 1, 2):
        assert_same(optimize(seed, "out.onnx"), result("out.onnx"))
        assert listing() == ["out.onnx", "out.onnx.data"]
        onnx.load("out.onnx")


@pytest.mark.parametrize("copy", [shutil.copy, os.link])
def test_a_backup_keeps_its_weights(copy):
    first = optimize(0, "out.onnx")
    copy("out.onnx", "out.bak")
    for seed, count in ((0, 3), (1, 4), (2, 4)):
        assert_same(optimize(seed, "out.onnx"), result("out.onnx"))
        assert_same(result("out.bak"), first)
        assert len(listing()) == count


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("real", ["v1.onnx", "store/v1.onnx"])
def test_a_link_is_replaced_and_its_model_stays(link, real):
    before = layer(real, "out.onnx.data", seed=9)
    link(real, "out.onnx")
    assert_same(optimize(0, "out.onnx"), result("out.onnx"))
    assert_same(result(real), before)


def test_standard_output_is_written_through():
    Path("stdout").symlink_to("/dev/fd/1")
    program = """if True:
        import pathlib, strew.files
        with strew.files.replacing(pathlib.Path("stdout")) as stream: stream.write(b"model")"""
    with Path("redirected").open("wb") as stream:
        subprocess.run([sys.executable, "-c", program], stdout=stream, check=True)
    assert Path("redirected").read_bytes() == b"model" and Path("stdout").is_symlink()


def test_a_report_stays_out_of_a_file_on_standard_output():
    path = MODELS / "idioms" / "index_add.dynamo.onnx"
    command = [sys.executable, "-m", "strew", "optimize", path, "/dev/stdout", "--no-verify"]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stdout == strew.optimize(path, verify=False).model.SerializeToString()
    assert b"Wrote" in done.stderr


def test_a_pipe_gets_the_weights_inside_the_model():
    reader, writer = os.pipe()
    expected = optimize(0, f"/dev/fd/{writer}")
    os.close(writer)
    with os.fdopen(reader, "rb") as stream:
        assert_same(result(stream.read()), expected)


@pytest.mark.parametrize("error", [OSError(5, "I/O error"), KeyboardInterrupt()])
@pytest.mark.parametrize("is_after", [False, True])
def test_a_model_has_its_own_weights_wherever_a_save_stops(monkeypatch, error, is_after):
    new, rename = optimize(1, "out.onnx"), os.replace

    def assert_whole():
        assert any(np.array_equal(result("out.onnx"), whole) for whole in (old, new))

    def failing(*paths):
        is_last = next(calls) == stop
        if is_after or not is_last:
            rename(*paths)
        assert_whole()  # as SIGKILL would leave it
        if is_last:
            raise error

    for stop in range(4):  # noqa: B007
        old, calls = optimize(0, "out.onnx"), itertools.count()
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(os, "replace", failing)
            optimize(1, "out.onnx")
        assert_whole()
        assert len(listing()) == 2


@pytest.mark.parametrize("bits", [0o600, 0o400, 0o664])
def test_an_unfinished_file_is_no_wider_than_the_one_it_replaces(bits):
    (out := Path("out")).touch()
    out.chmod(bits)
    with files.replacing(out) as stream:
        assert not mode(stream.name) & ~bits
    assert mode(out) == bits


def test_private_weights_stay_private():
    optimize(0, "out.onnx")
    Path("out.onnx.data").chmod(0o600)
    optimize(1, "out.onnx")
    assert mode("out.onnx.data") == 0o600


def test_a_group_that_cannot_be_kept_loses_its_rights(monkeypatch):
    (out := Path("out")).touch(0o640)
    group = next((g for g in os.getgroups() if g != out.stat().st_gid), 1)
    try:
        os.chown(out, -1, group)
    except OSError:
        pytest.skip("the user has no second group")
    with files.replacing(out):
        pass
    assert (out.stat().st_gid, mode(out)) == (group, 0o640)
    monkeypatch.setattr(os, "fchown", lambda *_: None)
    with files.replacing(out):
        pass
    assert mode(out) == 0o600


def trainable():
    model = parse("""g (float[4,2] x, float[1,2] u) => (float[4,2] y)
        <float[1,2] w = {0, 0}, int64[1,1] row = {1}, int64[1,1] fixed = {2}, float rate = {0.5}> {
        unused = Neg(u)  a = ScatterND(x, row, w)  b = local.write(a, fixed, u)  y = Neg(b) }
        <domain: "local", opset_import: ["": 18]>
        write (a, i, u) => (b) { b = ScatterND(a, i, u) }""")
    step = onnx.parser.parse_graph("""step () => (float[1,2] new, int64[1,1] next, float[4,2] c) {
        d = Mul(unused, rate)  new = Sub(w, d)  next = Add(row, row)
        c = local.write(b, row, d) }""")
    info = model.training_info.add(algorithm=step)
    for key, value in {"w": "new", "row": "next"}.items():
        info.update_binding.add(key=key, value=value)
    return model


def training_step(model, **weights):
    """As the specification has it: the graph and the algorithm, joined."""
    step = onnx.ModelProto.FromString(model.SerializeToString())
    step.graph.MergeFrom(step.training_info.pop().algorithm)
    for weight in step.graph.initializer:
        if weight.name in weights:
            weight.CopyFrom(onnx.numpy_helper.from_array(weights[weight.name], weight.name))
    return ort.reference(step).run({"x": np.eye(4, 2, dtype="f"), "u": np.float32([[5, 6]])})


def test_training_goes_on_after_optimizing():
    model = trainable()
    plain = strew.optimize(model, verify=False, target="no-scatter").model
    # Names that the rewrite would like to use.
    taken = {name for node in plain.graph.node for name in node.output} - {"unused", "a", "b", "y"}
    for name in sorted(taken):
        model.training_info[0].algorithm.node.append(onnx.helper.make_node("Neg", ["u"], [name]))
    optimized = strew.optimize(model, target="no-scatter").model
    assert optimized.training_info == model.training_info
    assert (optimized.graph.input, optimized.graph.output) == (
        model.graph.input,
        model.graph.output,
    )
    later = {"w": np.float32([[7, 8]]), "row": np.array([[3]])}
    for pair in zip(training_step(optimized, **later), training_step(model, **later), strict=True):
        assert_same(*pair)


def test_external_weights_of_training_are_saved():
    model, state = trainable(), np.arange(8, dtype="f")
    Path("state.bin").write_bytes(state.tobytes())
    tensor = model.training_info[0].algorithm.initializer.add(name="s", dims=[8], data_type=1)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="state.bin")
    Path("out").mkdir()
    strew.optimize(model, verify=False).save("out/m.onnx")
    (saved,) = onnx.load("out/m.onnx").training_info[0].algorithm.initializer
    assert_same(onnx.numpy_helper.to_array(saved, "out"), state)


def test_notes_are_kept():
    model = parse("""g (float[4,2] x, int64[E,1] i, float[E,2] u) => (float[4,2] y)
        <float[2] w = {1, 2}, float scale = {0.1}> { a = Mul(x, w)  y = ScatterND(a, i, u) }""")
    note = model.graph.quantization_annotation.add(tensor_name="a")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    model.ir_version, model.model_version, model.domain = 11, 3, "org.example"
    model.configuration.add(name="pair", num_devices=2)
    for part in (model, model.graph, model.graph.input[0], model.graph.initializer[0]):
        part.doc_string = "about"
        part.metadata_props.add(key="k", value="v")
    optimized = strew.optimize(model, verify=False).model
    for side in (model, optimized):
        side.graph.ClearField("node")
        side.graph.ClearField("value_info")
        side.ClearField("opset_import")
    assert optimized == model
