"""Random graphs, through analysis, fusion and in-place writes, against ONNX Runtime."""

import onnx
from helpers import assert_same, unoptimized
from hypothesis import assume, given, note, settings
from programs import programs

import strew


@settings(max_examples=settings().max_examples * 2)
@given(programs())
def test_random_program(low_thresholds, program):
    model, feed = program
    note(onnx.printer.to_text(model.graph))
    try:
        expected = unoptimized(model, feed)
    except strew.StrewError:
        assume(False)
    before = {name: array.copy() for name, array in feed.items()}
    session = strew.Session(model, 2)
    note("\n".join(session.describe()))
    for _ in range(2):
        for actual, wanted in zip(session.run(None, feed), expected, strict=True):
            assert_same(actual, wanted)
    for name, array in feed.items():
        assert_same(array, before[name])
