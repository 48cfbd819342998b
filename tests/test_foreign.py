"""Paddle's and OneFlow's programs against the results that the frameworks gave."""

import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import strew
from strew.commands.main import main
from strew.runtime import ort

RECORDED = Path(os.environ.get("STREW_RECORDED") or Path(__file__).with_name("recorded"))
PROGRAMS = sorted([*RECORDED.glob("paddle/*.npz"), *RECORDED.glob("oneflow/*.npz")])


def program_of(record):
    return record.with_suffix(".json" if record.parent.name == "paddle" else "")


def stored_run(record):
    """A session, its inputs, and the framework's results."""
    session, stored = strew.Session(program_of(record)), np.load(record)
    arrays = [stored[name] for name in sorted(stored, key=lambda name: name == "expected")]
    feed = dict(zip((value.name for value in session.get_inputs()), arrays, strict=False))
    return session, feed, arrays[len(feed) :]


@pytest.mark.parametrize("record", PROGRAMS, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_recorded_results(record):
    session, feed, expected = stored_run(record)
    model = strew.optimize(program_of(record), feed).model
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    for results in (session.run(None, feed), ort.reference(model, threads=2).run(feed)):
        for position, pair in enumerate(zip(results, expected, strict=True)):
            options = {"err_msg": f"result {position}", "strict": True}
            if pair[1].dtype.kind == "f":
                np.testing.assert_allclose(*pair, 1e-4, 1e-5, **options)
            else:
                np.testing.assert_array_equal(*pair, **options)


@pytest.mark.parametrize(
    ("name", "changed", "change", "message"),
    [
        ("messages", "x2", lambda ids: ids - 9, "out of"),
        ("messages", "x3", lambda ids: ids - 1, "out of"),
        ("messages", "x1", lambda rows: rows[:5], None),
        ("counts", "x0", lambda ids: np.append(ids[1:], -1), "out of"),
        ("repeats", "x1", lambda times: times - 1, "repeats are negative"),
        ("repeats", "x1", lambda times: times[:2], "one count for each row"),
        ("segments", "x1", lambda ids: ids[::-1], "not sorted"),
        ("segments", "x1", lambda ids: ids[:0], "one id"),
        ("squeeze", "x0", lambda x: x[:1], "name the axes"),
        ("squeeze", "x1", lambda x: x.repeat(2, 0), "Squeeze"),
        ("classes", "x0", lambda ids: ids + 5, "class is out of range"),
        ("index_sample", "x1", lambda ids: ids * 0 - 1, "(?i)out of"),
        ("encoder", "x0", lambda ids: ids - 1, "out of"),
        ("halves", "x0", lambda x: x[:5], "Split"),
        ("reductions", "x0", lambda x: x[:0], "axis is empty"),
    ],
)
def test_inputs_without_a_right_result_are_refused(name, changed, change, message):
    record = Path(__file__).with_name("recorded") / "paddle" / f"{name}.npz"
    session, feed, _ = stored_run(record)
    feed[changed] = np.ascontiguousarray(change(feed[changed]))
    with pytest.raises(strew.StrewError, match=message):
        session.run(None, feed)
    optimized = ort.reference(strew.optimize(program_of(record), verify=False).model)
    with pytest.raises(strew.StrewError):
        optimized.run(feed)


@pytest.mark.parametrize("name", ["scatter_overwrite", "scatter_sum"])
def test_another_size_on_several_threads(name):
    rng, path = np.random.default_rng(0), RECORDED / "paddle" / name
    table = np.ones((900, 4), "f")
    ids = rng.integers(800, size=90_000)
    rows = rng.random((90_000, 4), "f")
    expected = table.copy()
    expected[ids] = rows * (name == "scatter_overwrite")
    np.add.at(expected, ids, rows * (name == "scatter_sum"))
    feed = {"x0": table, "x1": ids[:, None] if name == "scatter_sum" else ids, "x2": rows}
    np.testing.assert_allclose(strew.Session(path).run(None, feed)[0], expected, 1e-5)
    np.testing.assert_allclose(
        ort.reference(strew.optimize(path).model, 2).run(feed)[0], expected, 1e-5
    )


@pytest.mark.parametrize("name", ["paddle/set_value.json", "oneflow/slice_update"])
def test_slice_assignments_need_no_scatter(name):
    model = strew.optimize(RECORDED / name, verify=False).model
    assert "Scatter" not in onnx.printer.to_text(model)


@pytest.mark.parametrize("name", ["counts", "repeats", "segments"])
def test_sizes_that_come_from_data_need_no_scatter(name):
    record = Path(__file__).with_name("recorded") / "paddle" / f"{name}.npz"
    _, feed, expected = stored_run(record)
    model = strew.optimize(program_of(record), target="no-scatter", verify=False).model
    assert "= Scatter" not in onnx.printer.to_text(model)
    for pair in zip(ort.reference(model).run(feed), expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("name", ["paddle/index_add.json", "oneflow/dim_scatter_add"])
def test_the_commands(name, tmp_path):
    model, out = str(RECORDED / name), str(tmp_path / "out.onnx")
    for arguments in (["optimize", model, out], ["verify", model, out], ["explain", model]):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    for path in RECORDED.glob("paddle/layers.*"):
        shutil.copy(path, tmp_path)
    text = (program := tmp_path / "layers.json").read_text()
    text = text.replace("1.relu", "1.novel").replace("1.gelu", "1.other")
    program.write_text(text.replace('true},"N":"is_test"', 'false},"N":"is_test"'))
    with pytest.raises(strew.ModelError, match=r"novel, dropout in training mode, other\. Rewrite"):
        strew.Session(tmp_path)


@pytest.mark.parametrize(
    ("name", "damaged", "kept", "message"),
    [
        ("paddle/layers.json", "paddle/layers.json", 900, "cut short"),
        ("paddle/layers.json", "paddle/layers.pdiparams", 900, "cut short"),
        ("paddle/layers.json", "paddle/layers.pdiparams", None, "weights are missing"),
        ("paddle/old.pdmodel", "paddle/layers.json", None, "paddle.jit.save"),
        ("oneflow/layers", "oneflow/layers/model.mlir", 900, "cut short"),
        ("oneflow/layers", "oneflow/layers/model.mlir", None, "nn.Graph"),
        ("oneflow/layers", "oneflow/layers/program.0.weight/out", 16, "cut short"),
        ("oneflow/layers", "oneflow/layers/program.0.weight/out", None, "are missing"),
    ],
)
def test_damaged_files(tmp_path, name, damaged, kept, message):
    copy = shutil.copytree(RECORDED, tmp_path / "copy")
    os.truncate(copy / damaged, kept) if kept else (copy / damaged).unlink()
    with pytest.raises(strew.ModelError, match=message):
        strew.Session(copy / name)


@pytest.mark.parametrize(
    "name", ["paddle/set_value.json", "paddle/gather.json", "oneflow/slice_update/model.mlir"]
)
def test_a_garbled_program_opens_or_is_refused(tmp_path, name):
    rng, words = random.Random(0), re.split(r"(-?\w+)", (RECORDED / name).read_text())
    path, refused = tmp_path / Path(name).name, 0
    for _ in range(int(os.environ.get("STREW_EXAMPLES", 100))):
        garbled = list(words)
        garbled[rng.randrange(len(words))] = rng.choice(
            [*words[1::2][:400], "", "-1", "9" * 20, "[]", "1e9"]
        )
        path.write_text("".join(garbled))
        try:
            strew.Session(path if path.suffix == ".json" else tmp_path, 1)
        except strew.StrewError:
            refused += 1
    assert refused
