"""Exports a plain function, and compares the result with eager PyTorch."""

import onnx
import torch
from helpers import assert_same
from torch.utils import _pytree

import strew.torch
from strew.arrays.operands import as_array
from strew.runtime import ort


def with_table(*args, **kwargs):
    table = strew.torch.translation_table()
    return torch.onnx.export(*args, custom_translation_table=table, **kwargs)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def exported(function, args, exporter=strew.torch.export, dynamic=True, **options):
    """Every axis is dynamic, unless the function fixes it."""
    shapes = tuple(dict.fromkeys(range(arg.dim()), torch.export.Dim.AUTO) for arg in args)
    program = exporter(
        Function(function).eval(),
        tuple(args),
        dynamic_shapes=(shapes,) if dynamic else None,
        verbose=False,
        **options,
    )
    onnx.checker.check_model(program.model_proto, full_check=True)
    return program


def operators(program):
    return [node.op_type for node in program.model.graph.all_nodes()]


def _array(tensor):
    return as_array((torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous())


def run(program, args):
    names = [value.name for value in program.model.graph.inputs]
    feed = dict(zip(names, map(_array, args), strict=True))
    return ort.reference(program.model_proto, threads=2).run(feed)


def assert_exports(function, *examples, **options):
    """Exported on the first example, it gives eager's very values on all of them."""
    program = exported(function, examples[0], **options)
    for args in examples:
        expected = _pytree.tree_leaves(function(*args))
        for want, got in zip(expected, run(program, args), strict=True):
            assert_same(got, _array(want))
    return program
