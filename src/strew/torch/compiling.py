"""`torch.compile(module, backend="strew")`: indexing runs as kernels, and the rest as it is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from strew.torch.cutting import fused
from strew.torch.mutation import mutations, write_in_place
from strew.torch.nodes import memory_of, name_of, value_of

_GATHERS = ("index.Tensor", "index_select.default", "gather.default", "clone.default")


def backend(module: GraphModule, example_inputs: list[Any], **_: Any) -> Callable[..., Any]:
    """`mode=` and `options=` are Inductor's, and change nothing here."""

    def for_inference(graph: GraphModule, _: Any) -> Any:
        return _boxed(fused(write_in_place(_without_copies(graph)), recycles=True))

    compiler = aot_autograd(
        inference_compiler=for_inference,
        # Training is short of memory, so what a region frees must be there for PyTorch.
        fw_compiler=lambda graph, _: _boxed(fused(graph, recycles=False)),
        partition_fn=_partition,
    )
    return compiler(module, example_inputs)


def _boxed(module: GraphModule) -> Callable[[list[Any]], Any]:
    def run(inputs: list[Any]) -> Any:
        return module.forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Rows that are gathered for each edge are gathered again in the backward graph, not kept."""
    changing = set(map(memory_of, mutations(joint)))
    for node in _without_copies(joint).graph.nodes:
        if name_of(node) in _GATHERS and "recompute" not in node.meta:
            if any(memory_of(source) in changing for source in node.all_input_nodes):
                node.meta.update(recompute=CheckpointPolicy.MUST_SAVE, ac_graph_id=0)
            elif _size(node) > _size(node.args[0]):
                node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def _size(node: Node) -> float:
    """In the example, or NaN where that depends on data."""
    shape = value_of(node).shape
    extents: list[Any] = [n.node.hint if isinstance(n, torch.SymInt) else n for n in shape]
    return float(math.prod(math.nan if extent is None else extent for extent in extents))


def _without_copies(module: GraphModule) -> GraphModule:
    """Only inputs are ever mutated, so another copy matters only if the caller gets it."""
    given = {memory_of(node) for node in module.graph.nodes if node.op != "call_function"}
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        (source,) = node.all_input_nodes
        is_own = memory_of(source) not in given
        if (
            is_own
            and not node.kwargs
            and value_of(source).is_contiguous()
            and not _is_exposed(node)
        ):
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)
    module.recompile()
    return module


def _is_exposed(node: Node) -> bool:
    def passes_on(user: Node) -> bool:
        is_aten = bool(name_of(user))
        return (
            not is_aten or getattr(user.target, "is_view", False) or "_unsafe_view" in name_of(user)
        )

    return any(
        user.op == "output"
        or "as_strided" in name_of(user)
        or (passes_on(user) and _is_exposed(user))
        for user in node.users
    )
