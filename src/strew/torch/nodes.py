"""What each node of an aten graph is to Strew."""

import enum
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from strew.frontends.aten import dense
from strew.frontends.aten.operators import INDEXING
from strew.ir import movement
from strew.torch.refusals import is_refused

_ARITHMETIC_TYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
# PyTorch's gradients read the further results of its own bags.
_LEFT_ALONE = ("embedding_bag", "segment_reduce")
_COPIES = ("copy.default", "diagonal_copy.default")


class Role(enum.Enum):
    INDEXING = enum.auto()
    COMPUTING = enum.auto()  # fused where it meets indexing
    FREE = enum.auto()  # a view or a fill: repeated wherever it is needed
    FOREIGN = enum.auto()


def name_of(node: Node) -> str:
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return str(node.target).removeprefix("aten.") if is_aten else ""


def is_own(node: Node) -> bool:
    """Whether it is an array function, with a list of results."""
    return getattr(node.target, "namespace", None) == "strew"


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def memory_of(node: Node) -> object:
    """The same for all tensors that share memory. Traced values share it as real ones do."""
    value = value_of(node)
    if isinstance(value, list | tuple) and value:  # pieces of one tensor, as from `split`
        value = value[0]
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else node


def device_of(graph: Graph) -> torch.device:
    """The one whose nodes are fused: a GPU if there is one."""
    values = (value_of(node) for node in graph.nodes)
    devices = (
        value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda
    )
    return next(devices, torch.device("cpu"))


def role_of(node: Node, device: torch.device) -> Role:
    role, name = _role_by_operator(node, device), name_of(node)
    return Role.FOREIGN if role is not Role.FOREIGN and name and is_refused(node, name) else role


def _role_by_operator(node: Node, device: torch.device) -> Role:
    name = name_of(node)
    if node.op != "call_function":
        return Role.FOREIGN
    if node.target is operator.getitem and is_own(node.all_input_nodes[0]):
        return role_of(node.all_input_nodes[0], device)
    values = torch.utils._pytree.tree_leaves([value_of(n) for n in (node, *node.all_input_nodes)])
    if not all(_is_usable(value, device) for value in values):
        return Role.FOREIGN
    if is_own(node):
        return Role.INDEXING
    if not name or not isinstance(value_of(node), torch.Tensor):
        return Role.FOREIGN
    if name in dense.VIEWS or name in dense.FILLS:
        return Role.FREE
    if _is_restrided(node) or name == "diagonal.default":
        return Role.FOREIGN
    if name in _COPIES or (name in dense.COMPUTING and _is_plain(node, name)):
        return Role.COMPUTING
    is_indexing = name in INDEXING and not any(word in name for word in _LEFT_ALONE)
    return Role.INDEXING if is_indexing else Role.FOREIGN


def _is_usable(value: Any, device: torch.device) -> bool:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested
        return is_dense and value.device == device and value.dtype in _ARITHMETIC_TYPES
    return isinstance(value, int | torch.SymInt)


def _is_plain(node: Node, name: str) -> bool:
    if name == "sum.dim_IntList":
        rank, dims = value_of(node.args[0]).dim(), value_of(node.args[1])
        is_trailing = 0 < len(dims or ()) < rank and min(d % rank for d in dims) == rank - len(dims)
        return is_trailing and value_of(node).is_floating_point()
    if name == "pow.Tensor_Scalar" and node.args[1] not in (1, 2):
        return False
    tensors = [value_of(n) for n in node.all_input_nodes if isinstance(value_of(n), torch.Tensor)]
    if value_of(node).is_floating_point() or name in (
        "_to_copy.default",
        "cat.default",
        "clone.default",
    ):
        return True
    # Integers and masks meet only their own type, so no number can overflow or be rounded.
    numbers = [n for n in (*node.args, *node.kwargs.values()) if not isinstance(n, Node)]
    kinds = {tensor.dtype for tensor in tensors}
    if kinds == {torch.int64}:
        return not any(isinstance(n, float) for n in numbers)
    return len(kinds) == 1 and tensors[0].is_floating_point()


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes, from the outermost. Any view of the tensor works on a dense one in this order."""

    def typical(number: Any) -> int:
        if isinstance(number, torch.SymInt):
            number = number.node.expr.subs(dict.fromkeys(number.node.expr.free_symbols, 1024))
        return int(number)

    moving = [
        axis for axis, extent in enumerate(tensor.shape) if not statically_known_true(extent == 1)
    ]
    moving.sort(key=lambda axis: -typical(tensor.stride(axis)))
    return list(movement.with_moved(tensor.dim(), moving))


def _is_restrided(node: Node) -> bool:
    """Whether something reads its memory, and not its elements."""
    names = {user: name_of(user) for user in node.users}
    return any(
        "as_strided" in name or (name in dense.VIEWS and _is_restrided(user))
        for user, name in names.items()
    )
