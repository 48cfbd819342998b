"""Indexing on complex tensors, which the exporter holds as pairs of real numbers.

Moving, summing and averaging treat the two parts alike, so the operator runs once on each.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx_ir
import torch
from torch.onnx._internal.exporter import _dispatching

from strew.errors import DTypeError
from strew.torch.translation import Table, Translation, recorder

# The arguments that hold elements. Any other is an index, or says how.
_DATA = frozenset(["self", "src", "source", "value", "values"])
_MIXES_PARTS = ("prod", "multiply")


@contextlib.contextmanager
def translated_by(table: Table) -> Iterator[None]:
    """The exporter takes custom translations for real tensors only, so its choice is amended."""
    stock = _dispatching.dispatch

    def dispatch(node: torch.fx.Node, registry: Any) -> Any:
        known = [entry.onnx_function for entry in registry.get_decomps(node.target)]
        translate = table.get(node.target)  # type: ignore[arg-type]
        if node.target is torch.ops.aten.select.int:  # which the exporter has for real tensors only
            translate = known[0]
        if translate and translate in known and any(map(_is_complex, node.all_input_nodes)):
            return functools.partial(_by_parts, node, translate), ""
        return stock(node, registry)

    with mock.patch.object(_dispatching, "dispatch", dispatch):
        yield


def _is_complex(node: object) -> bool:
    traced = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    return isinstance(traced, torch.Tensor) and traced.is_complex()


def _by_parts(node: Any, translate: Translation, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in node.target._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    traced = dict(zip(names, node.args, strict=False)) | node.kwargs
    if given.get("reduce") in _MIXES_PARTS or isinstance(given.get("alpha"), complex):
        raise DTypeError(f"{node.target}: a product of complex numbers cannot be exported")

    def on_part(part: int) -> Any:
        data = {k: _part(v, _is_complex(traced[k]), part) for k, v in given.items() if k in _DATA}
        parts = given | data
        positional = [parts.pop(name) for name in names[: len(args)]]
        return translate(*positional, **parts)

    op = recorder().opset
    if not _is_complex(node):  # a complex source, copied into a real tensor
        is_bool = node.meta["val"].dtype == torch.bool
        return op.Or(on_part(0), on_part(1)) if is_bool else on_part(0)
    return op.Concat(*(op.Unsqueeze(on_part(part), [-1]) for part in (0, 1)), axis=-1)


def _part(value: Any, is_pair: bool, part: int) -> Any:
    if not isinstance(value, onnx_ir.Value):
        return (value.real, value.imag)[part]
    assert value.shape is not None
    op = recorder().opset
    if is_pair:
        result, shape = op.Gather(value, part, axis=-1), onnx_ir.Shape(value.shape[:-1])
    elif part:
        result, shape = op.Expand(op.CastLike(0, value), op.Shape(value)), value.shape
    else:
        return value
    result.dtype, result.shape = value.dtype, shape
    return result
