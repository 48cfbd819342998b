"""A program's writes to its inputs, which PyTorch has turned into copies of the whole input."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import GraphModule, Node

from strew.arrays.subscripts import at
from strew.frontends.aten import dense
from strew.torch.nodes import name_of, value_of

_WHOLE = slice(None)


def mutations(module: GraphModule) -> dict[Node, Node]:
    """The new value of each input that changes."""
    inputs = {node.meta.get("desc"): node for node in module.graph.find_nodes(op="placeholder")}
    output: Any = module.graph.output_node()
    return {
        inputs[described.mutated_input]: value
        for described, value in zip(output.meta["desc"], output.args[0], strict=True)
        if isinstance(described, InputMutationAOTOutput)
    }


def origin(node: Node) -> Node:
    """The tensor whose memory a view shares."""
    while getattr(node.target, "is_view", False) or name_of(node) in dense.VIEWS:
        node = node.all_input_nodes[0]
    return node


def write_in_place(module: GraphModule) -> GraphModule:
    """A scatter that gives an input its new value goes to the input itself, as into a cache."""
    for source, write in mutations(module).items():
        if name_of(write) not in _WRITES or write.args[0] is not source or write.kwargs:
            continue
        is_plain = value_of(source).dim() and all(
            value_of(n).dtype != torch.uint8
            for n in write.all_input_nodes
            if isinstance(value_of(n), torch.Tensor)
        )
        if is_plain and _is_last_reader(write, source):
            write.target = _WRITES[name_of(write)]
    return module


def _is_last_reader(write: Node, source: Node) -> bool:
    """Whether all else that reads the input goes into the write, and so is done before it."""
    before, stack = set(), [write]
    while stack:
        if (node := stack.pop()) not in before:
            before.add(node)
            stack += node.all_input_nodes
    views = [node for node in before if origin(node) is source]
    return all(
        user in before or name_of(user) == "sym_size.int" for view in views for user in view.users
    )


def _written(x: Any, dim: int, key: Any, values: Any, adds: bool = False) -> Any:
    selection = at(x)[(*[_WHOLE] * (dim % x.dim()), *key)]
    return (selection.add if adds else selection.set)(values.to(x.dtype), out=x)


def _put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    return _written(
        x, 0, [_WHOLE if index is None else index for index in indices], values, accumulate
    )


def _copy_rows(x: Any, dim: int, index: Any, source: Any) -> Any:
    return _written(x, dim, [index.reshape(-1)], source)


def _add_rows(x: Any, dim: int, index: Any, source: Any) -> Any:
    return _written(x, dim, [index.reshape(-1)], source, adds=True)


def _put_slice(
    x: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return _written(x, dim, [slice(start, end, step)], src)


def _put_one(x: Any, src: Any, dim: int, index: int) -> Any:
    return _written(x, dim, [index], src)


_WRITES: dict[str, Callable[..., Any]] = {
    "index_add.default": _add_rows,
    "index_copy.default": _copy_rows,
    "index_put.default": _put,
    "select_scatter.default": _put_one,
    "slice_scatter.default": _put_slice,
}
