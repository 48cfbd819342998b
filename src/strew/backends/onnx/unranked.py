"""Repairs for scatters whose ranks only a run shows, and which therefore are not in the IR."""

import onnx_ir
from onnx_ir import Value

from strew.backends.onnx.builder import Builder, computing_type
from strew.ir.dtypes import DType


def as_safe_elements(build: Builder, node: onnx_ir.Node, dtype: DType | None) -> Value:
    """A ScatterND or ScatterElements node as ScatterElements, in a type that it can reduce in."""
    data, indices, updates = (value for value in node.inputs if value is not None)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    casts = None if dtype is None or attributes.get("reduction", "none") == "none" else dtype
    if casts is not None:
        data, updates = (build.cast(v, casts, computing_type(casts)) for v in (data, updates))
    if node.op_type == "ScatterND":
        result = _flattened(build, data, indices, updates, attributes)
    else:
        result = build("ScatterElements", data, indices, updates, **attributes)
    return result if casts is None else build.cast(result, computing_type(casts), casts)


def misfits(build: Builder, node: onnx_ir.Node) -> Value:
    """The axes on which a ScatterND's updates have the wrong extent. Flattening would hide them."""
    data, indices, updates = (build("Shape", value) for value in node.inputs if value is not None)
    row = build.slice(data, build.slice(indices, [-1]))
    # The mark keeps shapes of different ranks from broadcasting.
    expected = build.concat([build.slice(indices, [0], [-1]), row, [-1]])
    return build("Not", build("Equal", build.concat([updates, [-1]]), expected))


def _flattened(
    build: Builder, data: Value, indices: Value, updates: Value, attributes: dict[str, object]
) -> Value:
    shape, length = build("Shape", data), build.length(indices, -1)
    indexed = build.slice(shape, [0], length)
    height, width = (
        build("ReduceProd", build.concat([[1], part]))
        for part in (indexed, build.slice(shape, length))
    )
    # Looking each tuple up in a table of row numbers wraps, checks and flattens it.
    numbers = build.reshape(build.count_to(height), indexed)
    ids = build.reshape(
        build("GatherND", numbers, build("Cast", indices, to=onnx_ir.DataType.INT64.value)), [-1, 1]
    )
    size = build.concat([build.length(ids), width])
    table = build.reshape(data, build.concat([height, width]))
    spread, updates = build("Expand", ids, size), build.reshape(updates, size)
    return build.reshape(build("ScatterElements", table, spread, updates, **attributes), shape)
