"""What is known of the inputs of a Loop's or a Scan's body."""

import onnx_ir

from strew.frontends.onnx.call import Call
from strew.ir import dtypes
from strew.ir.dtypes import DType
from strew.ir.expr import ONE, Buffer, Expr, Value

Known = tuple[DType, list[Expr | None]] | None


def inputs_of(call: Call, body: onnx_ir.Graph) -> tuple[list[Known], dict[int, int]]:
    """Each input's type and shape, and for each state input the output that feeds it."""
    node, given = call.node, call.inputs
    if node.domain or node.op_type not in ("Loop", "Scan") or len(given) != len(body.inputs):
        return [None] * len(body.inputs), {}
    if node.op_type == "Loop":
        counters: list[Known] = [
            (dtype, [ONE] * len(declared.shape or ()))
            for dtype, declared in zip((dtypes.INT64, dtypes.BOOL), body.inputs, strict=False)
        ]
        return [*counters, *map(_state, given[2:])], {k: k - 1 for k in range(2, len(given))}
    count = len(given) - call.attribute("num_scan_inputs")
    axes = call.attribute("scan_input_axes", [0] * (len(given) - count))
    steps = map(_step, given[count:], axes)
    return [*map(_state, given[:count]), *steps], {k: k for k in range(count)}


def _state(initial: Value | None) -> Known:
    """Its extents may change from one round to the next."""
    return (initial.dtype, [None] * initial.rank) if isinstance(initial, Buffer) else None


def _step(sequence: Value | None, axis: int) -> Known:
    if not isinstance(sequence, Buffer) or not sequence.rank:
        return None
    return sequence.dtype, [n for a, n in enumerate(sequence.shape) if a != axis % sequence.rank]
