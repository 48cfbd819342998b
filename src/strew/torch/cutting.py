"""Cuts the regions of indexing out of an aten graph."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from strew.frontends.aten import dense
from strew.torch.mutation import writes_in_place
from strew.torch.nodes import Role, device_of, is_own, memory_order, name_of, role_of, value_of
from strew.torch.regions import Region, is_arithmetic, makes_sizes


def fused(module: GraphModule, recycles: bool) -> GraphModule:
    """An aten graph with each region of indexing as one call.

    It takes a list of its inputs and empties it, so that each is freed after its last use. With
    `recycles`, the memory of a large result is kept for the next one.
    """
    graph = _Cutter(module.graph, recycles).graph
    graph.eliminate_dead_code(
        lambda node: node.op != "call_function" or not node.meta.get("is_pure")
    )
    graph.set_codegen(_BoxedCodeGen())
    return GraphModule(module, graph)


class _Cutter:
    """Puts off all that could be fused until something else needs it, and then runs it at once."""

    def __init__(self, source: Graph, recycles: bool) -> None:
        self.graph, self._recycles = Graph(), recycles
        device = device_of(source)
        self._roles = {node: role_of(node, device) for node in source.nodes}
        self._done: dict[Node, Node] = {}
        self._sizes: dict[Any, tuple[Node, int | None]] = {}  # where each is first seen
        for node in source.nodes:
            if not self._can_size(node):
                self._roles[node] = Role.FOREIGN
            self._note_sizes(node)
        put_off: list[Node] = []
        for node in source.nodes:
            if self._roles[node] is not Role.FOREIGN or self._is_measure(node):
                put_off.append(node)
                continue
            due = self._still_needed(put_off) if writes_in_place(node) else []
            self._compute([*due, *node.all_input_nodes])
            self._copy(node)

    def _still_needed(self, put_off: list[Node]) -> list[Node]:
        """Empties the list. Nothing is put off past a write, which may change what it reads."""
        waiting, counted = set(put_off), {node for node, _ in self._sizes.values()}
        work = [node for node in put_off if self._roles[node] is not Role.FREE]
        put_off.clear()
        return [
            node
            for node in work
            if not is_own(node) and not self._is_measure(node)
            if self._escapes(node, waiting)
            or (node in counted and self._roles[node] is Role.INDEXING)
        ]

    def _can_size(self, node: Node) -> bool:
        """Whether a region can work out its shape. PyTorch can name a size that nothing defines."""
        if self._roles[node] in (Role.FOREIGN, Role.INDEXING) or makes_sizes(node):
            return True
        return all(self._terms(size, node) is not None for size in _symbolic_sizes([node]))

    def _terms(self, size: Any, node: Node) -> list[Any] | None:
        """The sizes from before a node that this one is spelled with."""
        if size.is_Integer:
            return []
        if size in self._sizes and self._sizes[size][0] < node:
            return [size]
        parts = [self._terms(part, node) for part in size.args]
        if None in parts or not is_arithmetic(size):
            return None
        return [term for part in parts for term in part or ()]

    def _note_sizes(self, node: Node) -> None:
        value = value_of(node)
        is_tensor = isinstance(value, torch.Tensor)
        if not self._is_measure(node):
            for axis, size in enumerate(value.shape) if is_tensor else [(None, value)]:
                if isinstance(size, torch.SymInt):
                    self._sizes.setdefault(size.node.expr, (node, axis))

    def _is_measure(self, node: Node) -> bool:
        """Asking for a size must not make a tensor exist."""
        return (
            name_of(node) == "sym_size.int"
            and self._roles[node.all_input_nodes[0]] is not Role.FOREIGN
        )

    def _size(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_Integer:
            return int(size)
        node, axis = self._sizes[size.node.expr]
        self._compute([node])
        found = self._done[node]
        return found if axis is None else self._pure(torch.ops.aten.sym_size.int, found, axis)

    def _pure(self, function: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(function, args, kwargs)
        node.meta["is_pure"] = True
        return node

    def _copy(self, node: Node) -> None:
        value = value_of(node)
        if name_of(node) in dense.FILLS and self._reads(node) != node.all_input_nodes:
            args: Any = torch.fx.map_arg(node.args, self._done.get)
            number = dense.FILLS[name_of(node)].value(args)
            sizes, order = list(map(self._size, value.shape)), memory_order(value)
            blank = self._pure(
                torch.empty_permuted, sizes, order, dtype=value.dtype, device=value.device
            )
            self._done[node] = self._pure(torch.ops.aten.fill_.Scalar, blank, number)
        else:
            self._done[node] = self.graph.node_copy(node, self._done.__getitem__)
            self._done[node].meta["is_pure"] = self._roles[node] is not Role.FOREIGN

    def _reads(self, node: Node) -> list[Node]:
        sources = node.all_input_nodes
        if name_of(node) in dense.FILLS:
            return [n for n in sources if not isinstance(value_of(n), torch.Tensor)]
        return [] if self._is_measure(node) else sources

    def _ancestors(self, nodes: Iterable[Node], enters: Callable[[Node], bool]) -> list[Node]:
        found, stack = set(), list(nodes)
        while stack:
            if (node := stack.pop()) not in found and enters(node):
                found.add(node)
                stack += self._reads(node)
        return sorted(found)

    def _compute(self, needed: Iterable[Node]) -> None:
        needed = list(needed)
        waiting = self._ancestors(needed, lambda node: node not in self._done)
        indexed: set[Node] = set()  # follows from indexing
        for node in waiting:
            if self._roles[node] is Role.INDEXING or not indexed.isdisjoint(self._reads(node)):
                indexed.add(node)
        work = [node for node in indexed if self._roles[node] is not Role.FREE]
        if work:
            self._fuse(self._ancestors(work, self._joins), needed)
        for node in self._ancestors(needed, lambda node: node not in self._done):
            if node in self._done:
                continue
            if self._is_measure(node):
                self._done[node] = self._size(value_of(node))
            else:
                self._copy(node)

    def _joins(self, node: Node) -> bool:
        role = self._roles[node]
        return role is Role.FREE or (role is not Role.FOREIGN and node not in self._done)

    def _fuse(self, nodes: list[Node], needed: list[Node]) -> None:
        # An array function gives all of its results at once.
        nodes = sorted({*nodes, *(user for node in nodes if is_own(node) for user in node.users)})
        inside = set(nodes)
        sources = [source for node in nodes for source in self._reads(node) if source not in inside]
        inputs = list(dict.fromkeys(sources))
        self._compute(inputs)
        unseen = self._unseen_sizes(nodes, inputs)
        sizes = list(map(self._size, unseen))
        if any(self._roles[node] is not Role.FREE and node in self._done for node in nodes):
            return self._compute(needed)  # a size took some of the work with it
        outputs = [
            node
            for node in nodes
            if self._roles[node] is not Role.FREE and not is_own(node)
            if self._escapes(node, inside)
        ]
        region = Region(nodes, inputs, unseen, outputs, self._recycles)
        values = [self._done[node] for node in (*region.tensors, *region.numbers)]
        results = self._pure(region, *values, *sizes)
        for position, node in enumerate(outputs):
            self._done[node] = self._pure(operator.getitem, results, position)

    def _unseen_sizes(self, nodes: list[Node], inputs: list[Node]) -> list[torch.SymInt]:
        """Those that no input shows: of views and fills, and the n in a view of 6*n as 2*n."""
        seen, inside = _symbolic_sizes(inputs), set(nodes)
        unseen = {}
        for node in nodes:
            for size in (size for size in _symbolic_sizes([node]) if size not in seen):
                for term in self._terms(size, node) or ():
                    source, axis = self._sizes[term]
                    if term not in seen and source not in inside:
                        value = value_of(source)
                        unseen[term] = value if axis is None else value.shape[axis]
        return list(unseen.values())

    def _escapes(self, node: Node, inside: set[Node]) -> bool:
        """Whether anything outside a region reads this, itself or through views."""
        readers = (user for user in node.users if node in self._reads(user))
        return any(
            self._escapes(user, inside) if self._roles[user] is Role.FREE else user not in inside
            for user in readers
        )


def _symbolic_sizes(nodes: Iterable[Node]) -> dict[Any, None]:
    values = (value_of(node) for node in nodes)
    sizes = (size for value in values for size in getattr(value, "shape", [value]))
    return {size.node.expr: None for size in sizes if isinstance(size, torch.SymInt)}
