"""Signs in a valid graph that its exporter got a scatter wrong."""

from collections.abc import Iterator

import onnx_ir

from strew.frontends.onnx.reader import Reader
from strew.ir.expr import Op, const, find
from strew.ir.rows import has_distinct_rows
from strew.ir.statements import Gather, Scatter

_MEAN_OPSET = 29
_REDUCING_SOURCES = ("scatter_reduce", "index_reduce")
_EARLY_MEAN = f'"mean" needs opset {_MEAN_OPSET}; below it, ONNX Runtime overwrites instead.'
_LOST_SUM = (
    "It overwrites zeros, and the result is then added to a tensor. That is how the older PyTorch "
    "exporter spells index_add and index_put(accumulate=True), and it drops all but one of the "
    "updates with the same index. It is right only if no index repeats."
)
_LOST_MEAN = (
    "It overwrites, but its name says that it came from {}. PyTorch's exporter turns a mean into "
    "an overwrite. Export the mean as a sum divided by a count."
)


def find_suspects(reader: Reader) -> Iterator[tuple[onnx_ir.Node, str]]:
    program = reader.program
    users = program.users()
    for scatter in (s for s in program.statements if isinstance(s, Scatter)):
        node, readers = scatter.origin, users[scatter.out]
        if scatter.reduce.averages and reader.model.opset_imports[""] < _MEAN_OPSET:
            yield node, _EARLY_MEAN
        if scatter.reduce.combine is not None:
            continue
        fills_zeros = scatter.base is const(0, scatter.out.dtype)
        is_only_added = readers and all(_adds(user, scatter) for user in readers)
        if fills_zeros and is_only_added and not has_distinct_rows(scatter, program):
            yield node, _LOST_SUM
        elif source := next((s for s in _REDUCING_SOURCES if s in _provenance(node)), None):
            yield node, _LOST_MEAN.format(source)


def _adds(user: object, scatter: Scatter) -> bool:
    if not isinstance(user, Gather) or user.value.op not in (Op.ADD, Op.SUM):
        return False
    return any(read.payload is scatter.out for read in find(Op.LOAD, user.value))


def _provenance(node: onnx_ir.Node) -> str:
    """The last part of each name: the operator's own, and not those of the modules around it."""
    names = (node.name, node.outputs[0].name, node.metadata_props.get("namespace"))
    return " ".join(name.split("/")[-1] for name in names if name)
