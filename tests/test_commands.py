"""The command line."""

import functools
import json
import shutil

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from helpers import MODELS, assert_same, build, model_feed

import strew
from strew.backends.onnx import rows
from strew.checking import comparison, timing
from strew.commands import bench
from strew.commands.main import main

SAGE = MODELS / "sage.dynamo.onnx"


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "race", functools.partial(timing.race, turn_seconds=0))
    monkeypatch.setattr(timing, "_SETTLING_SECONDS", 0)
    monkeypatch.chdir(tmp_path)


def strew_command(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_demo():
    assert "ONNX Runtime's speed" in strew_command("demo")


@pytest.mark.parametrize(
    "save",
    [
        lambda feed: np.savez("in.npz", **feed),
        lambda feed: np.savez("in.npz", *feed.values()),
        lambda feed: np.savez_compressed(
            "in.npz", **{n: np.asfortranarray(a) for n, a in feed.items()}
        ),
        lambda feed: np.savez(
            "in.npz", in0=feed["in0"].astype(">f8"), in1=feed["in1"].astype("u1")
        ),
    ],
)
def test_run(save):
    feed = model_feed(SAGE)
    save(feed)
    shutil.copy(SAGE, "mö del.ONNX")
    strew_command("run", "mö del.ONNX", "--inputs", "in.npz", "--outputs", "out.npz")
    assert_same(*np.load("out.npz").values(), *strew.Session(SAGE).run(None, feed))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda feed: {"in0": feed["in0"]}, "is missing"),
        (lambda feed: {**feed, "in1": feed["in1"] + 0.5}, "must be int64"),
        (lambda feed: {**feed, "in1": feed["in1"] + 60}, "out of range"),
        (lambda feed: {**feed, "in1": np.array([{}])}, "plain arrays"),
    ],
)
def test_a_failed_run_keeps_the_old_output(tmp_path, change, cause):
    np.savez("in.npz", **change(model_feed(SAGE)))
    (tmp_path / "out.npz").write_text("earlier")
    message = strew_command("run", SAGE, "--inputs", "in.npz", "--outputs", "out.npz", status=1)
    assert cause in message and message.count("\n") == 1
    assert (tmp_path / "out.npz").read_text() == "earlier"


def test_names_stay_text():
    feed = {"x": np.ones(2, "f")}
    onnx.save(build('"[bold]a/b" = Neg(x)  file = Abs(x)', feed, ["[bold]a/b", "file"]), "m.onnx")
    np.savez("in.npz", **feed)
    assert "[bold]a/b" in strew_command("run", "m.onnx", "--inputs", "in.npz", "--outputs", "o.npz")
    assert list(np.load("o.npz")) == ["[bold]a/b", "file"]


def test_bench_compares_the_results(monkeypatch):
    model = MODELS / "idioms" / "scatter_add.legacy.onnx"
    assert strew_command("bench", model).count("match") == 2
    monkeypatch.setattr(strew.Session, "run", lambda _, __, feed: [feed["in0"]])
    assert "results differ" in strew_command("bench", model, status=1)


@pytest.mark.parametrize("path", sorted(MODELS.rglob("*.onnx")), ids=lambda path: path.stem)
def test_inputs_can_be_made_up(path):
    feed = bench.make_up(path, strew.Session(path))
    assert all(array.size > 1 for array in feed.values())


def test_made_up_indices_span_what_they_index():
    feed = bench.make_up(SAGE, strew.Session(SAGE))
    assert feed["in1"].max() == len(feed["in0"]) - 1 and feed["in1"].shape[1] > len(feed["in0"])


def test_optimize_in_place_then_verify():
    original = MODELS / "idioms" / "slice_2d.legacy.onnx"
    shutil.copy(original, "m.onnx")
    assert "Verified on" in strew_command("optimize", "m.onnx", "m.onnx")
    assert "no scatter" in strew_command("explain", "m.onnx")
    assert "Verified on" in strew_command("verify", original, "m.onnx")


def test_explain_as_json_and_as_a_table():
    model = MODELS / "suspect" / "index_put_acc.legacy.onnx"
    report = json.loads(strew_command("explain", model, "--json"))
    (scatter,) = report["scatters"]
    assert "[in1[i], j] = " in scatter["loop"] and scatter["remains"] and scatter["warnings"]
    assert report["operators_before"]["ScatterND"] == 1
    assert "Warning" in strew_command("explain", model)


def test_verify_finds_the_lost_accumulation():
    models = (
        MODELS / "idioms" / "index_add.dynamo.onnx",
        MODELS / "suspect" / "index_add.legacy.onnx",
    )
    for name, path in zip("ab", models, strict=True):
        model = onnx.load(path)
        model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
        onnx.save(model, name)
    assert "differs" in strew_command("verify", "a", "b", status=1)


def test_nothing_is_written_on_a_mismatch(monkeypatch, tmp_path):
    monkeypatch.setattr(rows, "reduction_of", lambda _: {})
    message = strew_command(
        "optimize", MODELS / "idioms" / "index_add.dynamo.onnx", "o.onnx", status=1
    )
    assert "differs" in message and not list(tmp_path.iterdir())


def test_no_scatter_names_what_remains():
    feed = {"x": np.array(["a"], object), "i": np.array([0]), "u": np.array(["b"], object)}
    onnx.save(build("[words] y = ScatterElements(x, i, u)", feed), "m.onnx")
    message = strew_command("optimize", "m.onnx", "o.onnx", "--target", "no-scatter", status=1)
    assert "remain in o.onnx: ScatterElements 'words'" in message
    assert "Not verified" in message and "--inputs" in message


@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38])
def test_a_large_fill_does_not_hide_a_difference(fill):
    expected = np.full(64, fill, "f")
    expected[:3] = [0, 0.5, 2]
    for place in range(3):
        assert comparison.difference(
            ["y"], [expected], [expected + np.eye(64, dtype="f")[place] / 10]
        )


def test_made_up_sizes_leave_room_for_fixed_indices():
    feed = {"x": np.zeros((1, 4), "f"), "u": np.zeros((1, 4), "f")}
    model = build("y = ScatterND(x, i, u)", feed, constants={"i": [[1000]]})
    assert strew.optimize(model).report.verification.verified


def test_a_lost_update_is_a_difference_and_rounding_is_not():
    sums = np.random.default_rng(0).standard_normal(1000, np.float32) * 3
    assert comparison.difference(["y"], [sums], [sums * np.float32(1 + 1e-6)]) is None
    assert "1 of 1,000" in comparison.difference(
        ["y"], [sums], [sums + np.eye(1000, dtype="f")[0] / 20]
    )
