"""Random graphs and their near misses: the rewritten model against the original, unverified."""

import onnx
import pytest
from helpers import assert_same, expected_of, unoptimized
from hypothesis import given, note, settings
from programs import ASSIGNMENTS, EVERYTHING, combined, programs, sliced, transposed

import strew
from strew.backends.onnx import chunks, forms


def check(program, target):
    model, feed = program
    expected = expected_of(model, feed)
    optimized = strew.optimize(model, target=target, verify=False)
    note(onnx.printer.to_text(optimized.model.graph))
    for actual, wanted in zip(unoptimized(optimized.model, feed), expected, strict=True):
        assert_same(actual, wanted)
    return optimized.report


@settings(max_examples=settings().max_examples * 4)
@given(programs((*ASSIGNMENTS, *ASSIGNMENTS, sliced, transposed, combined)))
def test_slice_assignments(program):
    check(program, "onnxruntime")


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "no-scatter"])
@given(programs(tuple(EVERYTHING)))
def test_any_indexing(monkeypatch, target, program):
    for name in ("MIN_WIDTH", "_MIN_SHARED_WIDTH", "_MIN_ELEMENTS", "_MIN_UPDATES"):
        monkeypatch.setattr(chunks, name, 2)
    monkeypatch.setattr(forms, "_MIN_ROW", 2)
    report = check(program, target)
    assert target != "no-scatter" or not any("Scatter" in op for op in report.operators_after)
