"""Random graphs and their near misses: the rewritten model against the original, unverified."""

import numpy as np
import onnx
import pytest
from consumers import in_openvino
from helpers import assert_same, expected_of, unoptimized
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from programs import ASSIGNMENTS, EVERYTHING, combined, programs, sliced, transposed

import strew
from strew.backends.onnx import chunks, forms, sorting
from strew.runtime import ort

TARGETS = ["onnxruntime", "openvino", "no-scatter"]


@pytest.fixture
def every_form(monkeypatch):
    """Small inputs take the forms of large ones."""
    for name in ("MIN_WIDTH", "_MIN_SHARED_WIDTH", "_MIN_ELEMENTS", "_MIN_UPDATES"):
        monkeypatch.setattr(chunks, name, 2)
    monkeypatch.setattr(forms, "_MIN_ROW", 2)
    monkeypatch.setattr(sorting, "MAX_BLOCK", 5)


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


@pytest.mark.parametrize("target", TARGETS)
@given(programs(tuple(EVERYTHING)))
def test_any_indexing(every_form, target, program):
    report = check(program, target)
    assert target != "no-scatter" or not any("Scatter" in op for op in report.operators_after)


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=settings().max_examples // 4)
@given(programs(tuple(EVERYTHING), extents=(2, 3, 4, 5, 9, 1)))
def test_any_indexing_in_openvino(every_form, target, program):
    model, feed = program
    limit = 2**31 - 1  # it cuts its inputs to 32 bits
    feed |= {name: a.clip(-limit, limit) for name, a in feed.items() if a.dtype == np.int64}
    expected = expected_of(model, feed)
    result = strew.optimize(model, target=target, verify=False).model
    note(onnx.printer.to_text(result.graph))
    actual = in_openvino(result, feed)
    if not all(map(np.array_equal, actual, expected)):  # it has faults of its own
        assume(all(map(np.array_equal, in_openvino(model, feed), expected)))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs)


def outcome(model, feed):
    try:
        return ort.reference(model).run(feed)
    except strew.StrewError as error:
        return error


@given(programs(tuple(EVERYTHING), extents=(2, 3, 4, 5, 1)), st.sampled_from(TARGETS), st.data())
def test_the_same_shapes_are_refused(every_form, program, target, data):
    model, feed = program
    note(onnx.printer.to_text(model.graph))
    axes = [
        (value.name, axis)
        for value in model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param
    ]
    assume(axes)
    name, axis = data.draw(st.sampled_from(axes))
    result = strew.optimize(model, target=target, verify=False).model
    note(onnx.printer.to_text(result.graph))
    shape = list(feed[name].shape)
    for extent in {1, shape[axis] + 1, max(shape[axis] - 1, 1)}:
        shape[axis] = extent
        changed = feed | {name: np.resize(feed[name], shape)}
        expected, actual = outcome(model, changed), outcome(result, changed)
        note(f"{name} {shape}: {expected}, {actual}")
        if isinstance(expected, list):
            assert isinstance(actual, list)
            for ours, theirs in zip(actual, expected, strict=True):
                assert_same(ours, theirs)
        elif not isinstance(expected, strew.BadIndexError):  # that may be about an index's value
            assert isinstance(actual, strew.StrewError)
