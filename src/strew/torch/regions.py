"""A part of an aten graph that runs as Strew's kernels."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from strew.arrays import calls, operands
from strew.frontends.aten import dense
from strew.frontends.aten.operators import INDEXING, lower_array_function
from strew.ir import algebra, movement
from strew.ir.composer import Composer
from strew.ir.expr import ZERO, Buffer, Expr, Shape, const
from strew.torch.nodes import is_own, memory_order, name_of, value_of


class Region:
    """Called with the values of `tensors`, `numbers` and `sizes`, it gives those of `outputs`."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        sizes: Sequence[Any],
        outputs: Sequence[Node],
        recycles: bool,
    ) -> None:
        self.tensors = [node for node in inputs if isinstance(value_of(node), torch.Tensor)]
        self.numbers = [node for node in inputs if node not in self.tensors]
        self.nodes, self.sizes, self.outputs = nodes, sizes, outputs
        self.orders = [memory_order(value_of(node)) for node in outputs]
        self._names = [node.name for node in self.tensors]
        self._restoring = [
            (position, [order.index(axis) for axis in range(len(order))])
            for position, order in enumerate(self.orders)
            if order != sorted(order)
        ]
        self._lowering = _Lowering(self, recycles)
        self.__name__ = "strew_region"

    def __call__(self, *values: Any) -> list[torch.Tensor]:
        tensors = dict(zip(self._names, values, strict=False))
        # The first tensor says where results go, so there must be one.
        given = tensors or {"nothing": torch.empty(0, device=value_of(self.outputs[0]).device)}
        results = calls.run(self._lowering, (), values[len(tensors) :], given)
        results = list(results) if isinstance(results, tuple) else [results]
        for position, axes in self._restoring:  # later views count on PyTorch's strides
            results[position] = results[position].permute(axes)
        return results


class _Lowering:
    __name__ = "torch.compile"

    def __init__(self, region: Region, recycles: bool) -> None:
        self._region, self.recycles = region, recycles

    def __call__(self, compose: Composer, /, *numbers: Expr, **buffers: Buffer) -> list[Buffer]:
        region, extents = self._region, _Extents()
        given = dict(zip(region.tensors, buffers.values(), strict=False))
        sizes = [
            pair
            for node, buffer in given.items()
            for pair in zip(value_of(node).shape, buffer.shape, strict=True)
        ]
        told = [*map(value_of, region.numbers), *region.sizes]
        sizes += [
            (size, _as_extent(item) if _is_nonnegative(size) else item)
            for size, item in zip(told, numbers, strict=True)
        ]
        extents.learn(sizes)
        values: dict[Node, Any] = {
            node: compose.conform(buffer, extents.of(node, buffer.shape))
            for node, buffer in given.items()
        }
        for node, item in zip(region.numbers, numbers, strict=False):
            values[node] = compose.tabulate(
                (), lambda node=node, item=item: extents.number(value_of(node), item)
            )
        for node in region.nodes:
            values[node] = _lower(
                compose.labelled(name_of(node) or str(node.target)), node, values, extents
            )
        return [
            compose.read(movement.transpose(values[node], order))
            if order != sorted(order)
            else values[node]
            for node, order in zip(region.outputs, region.orders, strict=True)
        ]


def _lower(compose: Composer, node: Node, values: dict[Node, Any], extents: "_Extents") -> Any:
    name, like = name_of(node), value_of(node)
    args: Any
    args, kwargs = map_arg((node.args, node.kwargs), values.get)
    if is_own(node):
        return lower_array_function(compose, *args)
    if node.target is operator.getitem:
        result = args[0][args[1]]
    elif name in INDEXING:
        result = INDEXING[name](compose, *args, **kwargs)
    else:
        tensors = [
            value_of(n) for n in node.all_input_nodes if isinstance(value_of(n), torch.Tensor)
        ]
        types = (operands.dtype_of(tensor.dtype) for tensor in (like, *tensors[:1], like))
        shape = () if makes_sizes(node) else extents.of(node)
        out = dense.Result(shape, next(types), next(types))
        result = dense.LOWERINGS[name](compose, out, *args, **kwargs)
    extents.learn(list(zip(like.shape, result.shape, strict=True)))
    return compose.conform(result, extents.of(node, result.shape))


_SIZE_FUNCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": algebra.add,
    "CleanDiv": algebra.floordiv,
    "FloorDiv": algebra.floordiv,
    "Max": algebra.maximum,
    "Min": algebra.minimum,
    "Mod": algebra.mod,
    "Mul": algebra.mul,
    "PythonMod": algebra.mod,
}


def makes_sizes(node: Node) -> bool:
    """Whether a dense operator's lowering works out its own shape."""
    return name_of(node) == "slice.Tensor"


def is_arithmetic(size: Any) -> bool:
    """Whether the IR has this size's outermost operation. sympy spells `n * n` as a power."""
    is_product = size.is_Pow and size.exp.is_Integer and size.exp > 0
    return bool(is_product) or type(size).__name__ in _SIZE_FUNCTIONS


def _is_nonnegative(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.is_nonnegative)


def _as_extent(number: Expr) -> Expr:
    return algebra.maximum(number, ZERO)


class _Extents:
    """The IR's expression for each of PyTorch's sizes. Equal sizes get the same one."""

    def __init__(self) -> None:
        self._known: dict[Any, Expr] = {}

    def learn(self, pairs: list[tuple[Any, Expr]]) -> None:
        symbolic = [(size.node.expr, own) for size, own in pairs if isinstance(size, torch.SymInt)]
        for size, own in sorted(symbolic, key=lambda pair: not pair[0].is_Symbol):
            if self._convert(size) is None:
                self._known[size] = own

    def of(self, node: Node, own: Shape | None = None) -> Shape:
        shape = [self._size(size) for size in value_of(node).shape]
        filled = [found or (own and own[axis]) for axis, found in enumerate(shape)]
        assert all(filled), f"the shape of {node} is not known from its region's inputs"
        return tuple(_as_extent(extent) for extent in filled if extent)

    def number(self, size: Any, own: Expr) -> Expr:
        return self._size(size) or own

    def _size(self, size: Any) -> Expr | None:
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else const(size)

    def _convert(self, size: Any) -> Expr | None:
        if size.is_Integer or size in self._known:
            return self._known.get(size) or const(int(size))
        parts = [found for part in size.args if (found := self._convert(part))]
        if not is_arithmetic(size) or len(parts) < len(size.args):
            return None
        if size.is_Pow:
            return functools.reduce(algebra.mul, parts[:1] * int(size.exp))
        return functools.reduce(_SIZE_FUNCTIONS[type(size).__name__], parts)
