"""Random graphs, through analysis, fusion and in-place writes, against ONNX Runtime."""

from helpers import assert_same, expected_of
from hypothesis import given, note, settings
from programs import programs

import strew


@settings(max_examples=settings().max_examples * 2)
@given(programs())
def test_random_program(low_thresholds, program):
    model, feed = program
    expected = expected_of(model, feed)
    before = {name: array.copy() for name, array in feed.items()}
    session = strew.Session(model, 2)
    note("\n".join(session.describe()))
    for _ in range(2):
        for actual, wanted in zip(session.run(None, feed), expected, strict=True):
            assert_same(actual, wanted)
    for name, array in feed.items():
        assert_same(array, before[name])
