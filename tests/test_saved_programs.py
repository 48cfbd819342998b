"""Programs that were saved with `torch.ops.strew` calls in them load in every later release."""

from pathlib import Path

import numpy as np
import pytest
import torch

import strew.torch

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.pt2")), ids=lambda path: path.stem)
def test_a_released_program_gives_its_results(path):
    *inputs, expected = map(torch.from_numpy, np.load(path.with_suffix(".npz")).values())
    torch.testing.assert_close(torch.export.load(path).module()(*inputs), expected)


def test_version_1_keeps_the_types_that_its_graph_expects():
    values, ids = torch.ones(3, dtype=torch.uint8), torch.tensor([0, 0, 1])
    text = "('segment_reduce', ('sum', 0), ('values', 'ids'), ())"
    (found,) = torch.ops.strew.segment_reduce([values, ids], [2], text)
    assert (found.dtype, found.tolist()) == (torch.uint8, [2, 1])
    text = "('segment_softmax', (0,), ('values', 'ids'))"
    (found,) = torch.ops.strew.segment_softmax([values.float(), ids], [2], text)
    assert found.tolist() == [0.5, 0.5, 1]


def test_a_later_version_is_refused():
    with pytest.raises(strew.ModelError, match="version 99"):
        torch.ops.strew.take([torch.ones(1), torch.zeros(1).long()], [], "(99, 'take', {})")
