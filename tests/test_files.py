"""Files as users have them, through the commands."""

import errno
import os
import random
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from helpers import MODELS

from strew import Session, StrewError, optimize
from strew.commands.main import main

NAMES = ["x[0]/in", "ids 'é'", 'rows "q"']
TABLE = np.arange(600, dtype="f").reshape(3, 200)
IDS = np.array([[2], [0], [2]])
ROWS = np.ones((3, 200), "f")
EXPECTED = 2 * TABLE + np.float32([[1], [0], [2]])


def model(opset=18):
    make = onnx.helper
    nodes = [
        make.make_node("Add", [NAMES[0], "w"], ["sum"]),
        make.make_node("ScatterND", ["sum", *NAMES[1:]], ["[/out]"], reduction="add"),
    ]
    inputs = [
        make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(a.dtype), ["n", a.shape[1]])
        for name, a in zip(NAMES, (TABLE, IDS, ROWS), strict=True)
    ]
    stale = make.make_tensor_value_info("sum", onnx.TensorProto.FLOAT, [7])
    output = make.make_tensor_value_info("[/out]", onnx.TensorProto.FLOAT, [None, 200])
    weights = [onnx.numpy_helper.from_array(TABLE, "w")]
    graph = make.make_graph(nodes, "g", inputs, [output], weights, value_info=[stale])
    return make.make_model(graph, opset_imports=[make.make_opsetid("", opset)], ir_version=8)


def strew(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "mes modèles [1]"
    (folder / "weights").mkdir(parents=True)
    onnx.save(
        model(), folder / "M.ONNX", "protobuf", save_as_external_data=True, location="weights/w.bin"
    )
    np.savez(folder / "in.npz", **dict(zip(NAMES, (TABLE, IDS, ROWS), strict=True)))
    return folder


@pytest.mark.parametrize(
    "stored",
    [
        np.asfortranarray,
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: array.astype("f8" if array.dtype.kind == "f" else "u1"),
    ],
)
def test_run_and_optimize(folder, tmp_path, stored):
    np.savez_compressed(
        folder / "in.npz", **dict(zip(NAMES, map(stored, (TABLE, IDS, ROWS)), strict=True))
    )
    given = "--inputs", folder / "in.npz"
    assert strew("optimize", folder / "M.ONNX", tmp_path / "out.onnx", *given).exit_code == 0
    for path in (folder / "M.ONNX", tmp_path / "out.onnx"):
        assert strew("run", path, *given, "--outputs", tmp_path / "out.npz").exit_code == 0
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["[/out]"], EXPECTED)


def edited(change):
    def damage(path):
        proto = onnx.load(path, "protobuf", load_external_data=False)
        change(proto.graph)
        path.write_bytes(proto.SerializeToString())

    return damage


def weights(path):
    return path.parent / "weights" / "w.bin"


POINTER = "version https://git-lfs.github.com/spec/v1\n"
DAMAGE = {
    "is empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: os.truncate(path, 60),
    "not an ONNX model": lambda path: path.write_text("Not found"),
    "web page": lambda path: path.write_text("<!DOCTYPE html><html>Sign in</html>"),
    "Git LFS": lambda path: path.write_text(POINTER),
    "w.bin is a Git LFS": lambda path: weights(path).write_text(POINTER.ljust(TABLE.nbytes)),
    "no file name": edited(lambda g: setattr(g.initializer[0].external_data[0], "value", "a\0")),
    "4 are declared": edited(lambda g: setattr(g.initializer[0].external_data[2], "value", "4")),
    "UTF-8": lambda path: path.write_bytes(path.read_bytes().replace(b"Add", b"A\xffd")),
    "malformed": edited(lambda graph: setattr(graph.node[1].attribute[0], "type", 2)),
    "are missing": lambda path: weights(path).unlink(),
    "outside": edited(lambda g: setattr(g.initializer[0].external_data[0], "value", "../w.bin")),
    "cycle": edited(lambda graph: graph.node[0].input.__setitem__(1, "[/out]")),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("command", ["run", "optimize"])
def test_a_damaged_model_gets_one_line(folder, cause, command):
    DAMAGE[cause](folder / "M.ONNX")
    (out := folder / "out").write_text("earlier")
    target = ["--outputs", out] if command == "run" else [out]
    result = strew(command, folder / "M.ONNX", *target, "--inputs", folder / "in.npz")
    assert result.exit_code == 1 and cause in result.output and result.output.count("\n") == 1
    assert out.read_text() == "earlier"


def test_weights_in_a_hard_link_get_one_line(folder):
    os.link(weights(folder / "M.ONNX"), folder / "twin")
    result = strew("run", folder / "M.ONNX", "--inputs", folder / "in.npz")
    assert (
        result.exit_code == 1 and "hard links" in result.output and result.output.count("\n") == 1
    )


def test_a_full_disk(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (out := folder / "out").write_text("earlier")
    before = set(folder.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    result = strew("optimize", folder / "M.ONNX", out)
    assert result.exit_code == 1 and "No space left" in result.output
    assert out.read_text() == "earlier" and set(folder.iterdir()) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_writing_leaves_nothing_half_written(folder, number):
    (out := folder / "out").write_text("earlier")
    before = set(folder.iterdir())
    program = f"""
import os, signal
from strew.commands.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.fsync = lambda _: signal.raise_signal({int(number)})
main()
"""
    arguments = ["run", folder / "M.ONNX", "--inputs", folder / "in.npz", "--outputs", out]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert result.returncode and b"Traceback" not in result.stderr
    assert out.read_text() == "earlier" and set(folder.iterdir()) == before


def test_a_garbled_model_opens_or_is_refused():
    rng, refused = random.Random(0), 0
    original = (MODELS / "gcn.legacy.onnx").read_bytes()
    for _ in range(int(os.environ.get("STREW_EXAMPLES", 50))):
        garbled = bytearray(original)
        garbled[rng.randrange(len(garbled))] = rng.randrange(256)
        try:
            Session(bytes(garbled), 1)
            optimize(bytes(garbled), verify=False)
        except StrewError:
            refused += 1
    assert refused
