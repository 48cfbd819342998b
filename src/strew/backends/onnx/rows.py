"""A scatter as ONNX's own scatter operators, and as a table of rows for other forms to work on."""

from collections.abc import Callable
from dataclasses import replace

from onnx_ir import Value

from strew.backends.onnx import lookups
from strew.backends.onnx.expressions import Emitter
from strew.ir import algebra, facts
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, variable, variables
from strew.ir.polynomial import difference, product
from strew.ir.rows import Rows
from strew.ir.statements import Scatter

_REDUCTIONS = {Op.ADD: "add", Op.MUL: "mul", Op.MIN: "min", Op.MAX: "max"}
# The first opset whose scatters have each reduction. An ONNX model never needs a later one.
REDUCES_SINCE = {None: 0, Op.ADD: 16, Op.MUL: 16, Op.MIN: 18, Op.MAX: 18}

Plain = Callable[[Emitter, Scatter], Value]


def reduction_of(scatter: Scatter) -> dict[str, str]:
    """The attribute that says it. ONNX's reductions always include the base."""
    combine = scatter.reduce.combine
    return {} if combine is None else {"reduction": _REDUCTIONS[combine]}


class Table:
    """The result as [rows, *row], the updates as [count, *row], and an id for each update.

    The scatter's rows of updates are whole rows of its result.
    """

    def __init__(self, emit: Emitter, scatter: Scatter) -> None:
        self.emit, self.scatter, self.rows = emit, scatter, Rows.of(scatter)
        self.row = tuple(sorted(self.rows.axes, key=self.rows.axes.__getitem__))
        self.counting = self.rows.update_variables
        self.count = product(*(var.extent for var in self.counting))
        self.height = self.rows.identity[2]
        self._axes = [*self.rows.key_axes, *sorted(self.rows.axes.values())]

    def base(self) -> Value:
        own = variables(self.scatter.out.shape)
        return self._flat(
            self.scatter.base, tuple(own[a] for a in self._axes), len(self.rows.key_axes)
        )

    def updates(self, value: Expr | None = None, row: Shape | None = None) -> Value:
        domain = (*self.counting, *(self.row if row is None else row))
        return self._flat(value or self.scatter.value, domain, len(self.counting))

    def ids(self, wrapped: bool = True) -> Value:
        """Unless `wrapped`, they may be negative or out of range, for an operator that checks."""
        key = self.rows.key(self.scatter.coords)
        return self.updates(key if wrapped else self.emit.raw_index(key, self.height), ())

    def row_of(self, value: Expr, row: Shape | None = None) -> Value:
        """One row that holds a constant."""
        return self.emit.tensor(value, (variable(-3, ONE), *(self.row if row is None else row)))

    def result(self, rows: Value) -> Value:
        build, shape = self.emit.build, self.scatter.out.shape
        if len(self.rows.key_axes) != 1:
            rows = build.reshape(rows, self.emit.numbers([shape[axis] for axis in self._axes]))
        return build.transpose(rows, [self._axes.index(axis) for axis in range(len(shape))])

    def write_elements(self, base: Value, ids: Value, updates: Value) -> Value:
        """One element at a time, and in order: slow, but safe for repeated ids."""
        build = self.emit.build
        if self.row:
            ids = build(
                "Expand",
                build.unsqueeze(ids, *range(1, 1 + len(self.row))),
                build("Shape", updates),
            )
        return build("ScatterElements", base, ids, updates, **reduction_of(self.scatter))

    def write_rows(self, base: Value, ids: Value, updates: Value, **reduction: str) -> Value:
        build = self.emit.build
        return build("ScatterND", base, build.unsqueeze(ids, 1), updates, **reduction)

    def _flat(self, expr: Expr, domain: Shape, leading: int) -> Value:
        tensor = self.emit.tensor(expr, domain or (variable(-3, ONE),))
        extents = [v.extent for v in domain]
        if leading == 1 or not domain:
            return tensor
        return self.emit.build.reshape(
            tensor, self.emit.numbers([product(*extents[:leading]), *extents[leading:]])
        )


def on_whole_rows(emit: Emitter, scatter: Scatter, form: Plain) -> Value:
    """Apply a form to the part of the result that rows of updates cover, and append the rest."""
    shape = scatter.out.shape
    short = [(var, a) for var, a in facts.row_axes(scatter).items() if var.extent is not shape[a]]
    if not short:
        return form(emit, scatter)
    var, axis = short[0]

    def part(start: Expr, count: Expr) -> tuple[Expr, Shape]:
        domain = variables(count if a == axis else extent for a, extent in enumerate(shape))
        coords = (algebra.add(v, start) if a == axis else v for a, v in enumerate(domain))
        return algebra.substitute(
            scatter.base, dict(zip(variables(shape), coords, strict=True))
        ), domain

    base, domain = part(ZERO, var.extent)
    out = Buffer(scatter.out.name, scatter.out.dtype, (v.extent for v in domain))
    covered = on_whole_rows(emit, replace(scatter, out=out, base=base), form)
    rest = emit.tensor(
        *part(var.extent, algebra.maximum(difference(shape[axis], var.extent), ZERO))
    )
    return emit.build.concat([covered, rest], axis)


def as_elements(emit: Emitter, scatter: Scatter) -> Value:
    """ScatterElements, which runs on one thread and so is always safe."""
    coords, domain = scatter.coords, scatter.domain
    plain = [
        axis for axis, coord in enumerate(coords) if coord in domain and coords.count(coord) == 1
    ]
    indexed = [axis for axis in range(len(coords)) if axis not in plain]
    counting = [var for var in domain if var not in [coords[axis] for axis in plain]]
    if len(indexed) != 1 or len(counting) != 1:
        return on_whole_rows(emit, scatter, _flat_elements)
    (axis,), shape = indexed, scatter.out.shape
    order = (*coords[:axis], *counting, *coords[axis + 1 :])
    index = emit.tensor(emit.raw_index(coords[axis], shape[axis]), order)
    base = emit.tensor(scatter.base, variables(shape))
    updates = emit.tensor(scatter.value, order)
    return emit.build("ScatterElements", base, index, updates, axis=axis, **reduction_of(scatter))


def _flat_elements(emit: Emitter, scatter: Scatter) -> Value:
    table = Table(emit, scatter)
    return table.result(
        table.write_elements(table.base(), table.ids(wrapped=False), table.updates())
    )


def as_leading_rows(emit: Emitter, scatter: Scatter) -> Value:
    """ScatterND on the first axis, between transposes if the index is on another."""
    table = Table(emit, scatter)
    ids, updates = table.ids(wrapped=False), table.updates()
    return table.result(table.write_rows(table.base(), ids, updates, **reduction_of(scatter)))


def as_rows(emit: Emitter, scatter: Scatter) -> Value:
    """ScatterND that moves whole rows where they lie."""
    return on_whole_rows(emit, scatter, _tuples)


def _tuples(emit: Emitter, scatter: Scatter) -> Value:
    table, build, shape = Table(emit, scatter), emit.build, scatter.out.shape
    if not table.rows.key_axes:
        return as_leading_rows(emit, scatter)
    length = table.rows.key_axes[-1] + 1
    outer = [var for var in table.row if table.rows.axes[var] < length]
    first = sum(table.rows.axes[var] < table.rows.key_axes[0] for var in outer)
    picking = (*outer[:first], *table.counting, *outer[first:])
    tuples = lookups.tuples(emit, scatter.coords[:length], shape, picking)
    updates = emit.tensor(scatter.value, (*picking, *table.row[len(outer) :]))
    base = emit.tensor(scatter.base, variables(shape))
    return build("ScatterND", base, tuples, updates, **reduction_of(scatter))
