"""An export has the opset that was asked for, or is refused."""

import onnx
import pytest
import torch
from exports import Function, assert_exports, exported, run, with_table
from torch.nn import functional
from torch.utils import _pytree

import strew
from strew.runtime import ort

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:index_reduce", "ignore:# The axis name"
)
NEWEST = max(filter(ort.takes_opset, range(onnx.defs.onnx_opset_version() + 1)))


def example(count):
    return torch.randn(6, 5), torch.randint(6, (count,)), torch.randn(count, 5)


def mixed(table, ids, rows):
    """Has the operators whose spelling changed between opsets 11 and 18."""
    h = functional.layer_norm(table[ids], (5,), table[0], table[1])
    return (
        (h.mean(1), h.sum(0), h.sum(), h.amax(0), h.norm(dim=1), h.argmax(1)),
        (h[None].softmax(1), h.chunk(2, 1), h.split([1, 4], 1), h.reshape(-1)[None].squeeze(0)),
        (functional.hardswish(h), h >= rows, functional.pad(h, (1, 1))),
        functional.interpolate(h[None, None], scale_factor=2),
        table.index_add(0, ids, functional.gelu(h)).index_reduce(0, ids, rows, "amax"),
    )


@pytest.mark.parametrize(
    ("opset", "optimize"), [(11, True), (12, False), (14, True), (17, True), (NEWEST, True)]
)
def test_dense_operators_are_respelled(opset, optimize):
    options = {"opset_version": opset, "optimize": optimize, "verbose": False}
    count = torch.export.Dim("count", min=2)
    shapes = (({}, {0: count}, {0: count}),)
    program = strew.torch.export(
        Function(mixed).eval(), example(4), dynamic_shapes=shapes, **options
    )
    assert program.model.opset_imports == {"": opset}
    onnx.checker.check_model(program.model_proto, full_check=True)
    args = example(9)
    results = list(map(torch.from_numpy, run(program, args)))
    torch.testing.assert_close(results, _pytree.tree_leaves(mixed(*args)))


@pytest.mark.parametrize("opset", [11, 17, NEWEST])
def test_indexing_alone(opset):
    program = assert_exports(lambda x, ids, _: x[ids], example(4), example(9), opset_version=opset)
    assert program.model.opset_imports == {"": opset}


@pytest.mark.parametrize(
    ("function", "opset", "message"),
    [
        (torch.tril, 13, "opset 13 has no Trilu"),
        (lambda x: x.long().relu(), 13, "opset 13.*Relu"),
        (torch.neg, 10, "opset_version must be from 11"),
        (torch.neg, 1000, "opset_version must be from 11"),
    ],
)
def test_what_an_opset_lacks_is_named(function, opset, message):
    with pytest.raises(strew.StrewError, match=message):
        exported(function, [torch.ones(3, 3)], opset_version=opset, verify=False)


def test_the_bare_table_refuses_an_opset_that_the_exporter_would_miss():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"index_add.*opset 17"):
        exported(
            lambda x, i, rows: x.index_add(0, i, rows), example(4), with_table, opset_version=17
        )
