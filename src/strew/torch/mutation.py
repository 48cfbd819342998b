"""A program's writes to its inputs, which PyTorch has turned into copies of the whole input."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import GraphModule, Node

from strew.arrays import writing
from strew.arrays.subscripts import at
from strew.frontends.aten.operators import INDEXING
from strew.ir.composer import Composer
from strew.ir.expr import Buffer
from strew.torch.nodes import Role, device_of, memory_of, name_of, role_of, value_of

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


def write_in_place(module: GraphModule) -> GraphModule:
    """A scatter that gives an input its new value goes to the input itself, as into a cache."""
    device, changes = device_of(module.graph), mutations(module)
    for source, write in changes.items():
        if not _can_write(write, source):
            continue
        # PyTorch sets the inputs one after another, and may set another one from this result.
        copies = [new for new in changes.values() if memory_of(new) == memory_of(write)]
        is_ours = len(copies) == 1 and role_of(write, device) is Role.INDEXING
        if is_ours and _is_last_reader(write, source):
            write.target = _SUBSCRIPTED.get(name_of(write)) or _Lowered(write)
    return module


def writes_in_place(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    is_ours = isinstance(node.target, _Lowered) or node.target in _SUBSCRIPTED.values()
    return is_ours or (schema is not None and schema.is_mutable)


def _can_write(write: Node, source: Node) -> bool:
    name, given = name_of(write), [value_of(node) for node in write.all_input_nodes[1:]]
    if not write.args or write.args[0] is not source or not value_of(source).dim():
        return False
    if name in _SUBSCRIPTED:  # to PyTorch, an index of uint8 is a mask
        indices: Any = write.args[1] if name == "index_put.default" else ()
        return not write.kwargs and all(
            i is None or value_of(i).dtype != torch.uint8 for i in indices
        )
    has_tensors_only = all(isinstance(value, torch.Tensor) for value in given)
    return name in INDEXING and name.startswith(_LOWERED) and has_tensors_only


def _is_last_reader(write: Node, source: Node) -> bool:
    """Whether nothing after the write reads the old values, through any of their views."""
    views = [source]
    for view in views:
        readers = [user for user in view.users if name_of(user) != "sym_size.int"]
        if any(write < reader for reader in readers):
            return False
        views += [reader for reader in readers if memory_of(reader) == memory_of(source)]
    return True


def _written(x: Any, dim: int, key: Any, values: Any, adds: bool = False) -> Any:
    selection = at(x)[(*[_WHOLE] * (dim % x.dim()), *key)]
    return (selection.add if adds else selection.set)(values.to(x.dtype), out=x)


def _put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    return _written(
        x, 0, [_WHOLE if index is None else index for index in indices], values, accumulate
    )


class _Lowered:
    """An operator's own lowering, since a subscript takes indices and shapes that it refuses."""

    def __init__(self, node: Node) -> None:
        self.__name__ = name_of(node).partition(".")[0]
        lower, args, kwargs = INDEXING[name_of(node)], node.args[1:], node.kwargs
        self._names = {k: f"argument{k}" for k, arg in enumerate(args) if isinstance(arg, Node)}

        def lowering(compose: Composer, data: Buffer, **tensors: Buffer) -> Any:
            given = (tensors.get(self._names.get(k, ""), arg) for k, arg in enumerate(args))
            return lower(compose, data, *given, **kwargs)

        lowering.__name__, self._lowering = self.__name__, lowering

    def __call__(self, x: Any, *args: Any, **_: Any) -> Any:
        tensors = {"data": x} | {name: args[k] for k, name in self._names.items()}
        return writing.write(self._lowering, (), (), tensors, x)


def _put_slice(
    x: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return _written(x, dim, [slice(start, end, step)], src)


def _put_one(x: Any, src: Any, dim: int, index: int) -> Any:
    return _written(x, dim, [index], src)


_SUBSCRIPTED: dict[str, Callable[..., Any]] = {
    "index_put.default": _put,
    "select_scatter.default": _put_one,
    "slice_scatter.default": _put_slice,
}
_LOWERED = ("index_add", "index_copy", "index_fill", "index_reduce", "scatter")  # as prefixes
