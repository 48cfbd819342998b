"""What a statement's expressions prove about it."""

from dataclasses import replace

from strew.ir import algebra, loops, polynomial
from strew.ir.dtypes import INT64, DType
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, variable, variables
from strew.ir.reductions import MAX, REPLACE, SUM
from strew.ir.statements import Gather, Scatter, Statement


def separated(scatter: Scatter) -> dict[Expr, int]:
    """The variables that can be read back from one coordinate alone, each with that axis.

    Updates that differ in such a variable never meet, so its loop is free of conflicts.
    """
    found: dict[Expr, int] = {}
    for axis, coord in enumerate(scatter.coords):
        if len(coord.variables) == 1:
            (var,) = coord.variables
            step = polynomial.slope(coord, var)
            if step is not None and step.op is Op.CONST and step is not ZERO:
                found.setdefault(var, axis)
    return found


def is_injective(scatter: Scatter) -> bool:
    """Whether no two updates go to the same element."""
    free = {*separated(scatter), *_distinct_positions(scatter.coords)}
    return all(var in free or var.extent is ONE for var in scatter.domain)


def _distinct_positions(coords: Shape) -> list[Expr]:
    """The variables that count a mask's elements, where every coordinate of those is used."""
    found, raw = [], set(map(unchecked, coords))  # a position is never negative, so none wraps
    for read in raw:
        if read.op is Op.LOAD and (shape := read.payload.points_into):
            rows = {load(read.payload, [const(k), read.args[1]]) for k in range(len(shape))}
            found += [read.args[1]] if rows <= raw else []
    return found


def unchecked(coord: Expr) -> Expr:
    """An index as it was given, before wrapping."""
    return coord.args[0] if coord.op is Op.CHECKED else coord


def combines_in_place(scatter: Scatter) -> bool:
    """Whether each update can be combined straight into the result."""
    reduce, dtype = scatter.reduce, scatter.out.dtype
    if reduce.combine is None or is_injective(scatter):
        return True
    stays_exact = [accumulator.dtype for accumulator in reduce.accumulators(dtype)] == [dtype]
    return stays_exact and scatter.include_self and not reduce.averages


def at_updates(scatter: Scatter, expr: Expr) -> Expr:
    """An expression over the result's variables, at the place of each update."""
    placed = zip(variables(scatter.out.shape), scatter.coords, strict=True)
    return algebra.substitute(expr, dict(placed))


def as_assignment(scatter: Scatter) -> Scatter:
    """For updates that never meet: a scatter that writes what each place becomes."""
    before = [at_updates(scatter, scatter.base)] if scatter.include_self else []
    value = scatter.reduce.of(*before, scatter.value)
    return replace(scatter, value=value, reduce=REPLACE, include_self=True)


def update_loops(scatter: Scatter) -> Shape:
    """The loops that tell updates apart, where a whole row counts as one update."""
    shape = scatter.out.shape
    whole = {var for var, axis in row_axes(scatter).items() if var.extent is shape[axis]}
    return tuple(var for var in scatter.domain if var not in whole)


def counter_of(scatter: Scatter) -> tuple[Scatter, Shape]:
    """A scatter that counts another's updates, once for each whole row, and where to read it."""
    shape, order = scatter.out.shape, update_loops(scatter)
    axes = [a for a, at in enumerate(scatter.coords) if at in order or at not in scatter.domain]
    domain, coords = loops.reorder(scatter.domain, (scatter.coords[a] for a in axes), order)
    out = Buffer("count", INT64, (shape[axis] for axis in axes))
    return Scatter(out, ZERO, domain, coords, ONE, SUM), tuple(variables(shape)[a] for a in axes)


def last_update_of(scatter: Scatter, dtype: DType = INT64) -> tuple[Scatter, Shape]:
    """Like `counter_of`, for the last update's position among `update_loops`, or -1 for none."""
    counter, place = counter_of(scatter)
    position = algebra.cast(algebra.flatten(counter.domain, counter.extents), dtype)
    out = Buffer("last", dtype, counter.out.shape)
    return replace(counter, out=out, base=const(-1, dtype), value=position, reduce=MAX), place


def update_at(scatter: Scatter, position: Expr) -> dict[Expr, Expr]:
    """The values of `update_loops` at a row-major position among them."""
    order = update_loops(scatter)
    return dict(zip(order, algebra.unflatten(position, [v.extent for v in order]), strict=True))


def written_by(scatter: Scatter, position: Expr) -> Expr:
    """Each element of an assignment's result, from its last update's position, or -1.

    There must be at least one update.
    """
    place = variables(scatter.out.shape)
    known = {var: place[axis] for var, axis in row_axes(scatter).items()}
    known.update(update_at(scatter, algebra.maximum(position, ZERO)))
    value = algebra.substitute(scatter.value, known)
    return algebra.where(algebra.less_equal(ZERO, position), value, scatter.base)


def finished(scatter: Scatter, totals: list[Expr], updates: Expr) -> Expr:
    """An element of the result, from its accumulators and its number of updates."""
    count = polynomial.total(updates, const(scatter.include_self))
    value = scatter.reduce.finish(totals, count, scatter.out.dtype)
    is_hit = algebra.less(ZERO, updates)
    return value if scatter.include_self else algebra.where(is_hit, value, scatter.base)


def as_folds(scatter: Scatter) -> Gather:
    """A dense sum, as a loop over its result."""
    kept, dtype = scatter.out.rank, scatter.out.dtype
    inner = {var: variable(-1 - k, var.extent) for k, var in enumerate(scatter.domain[kept:])}
    (accumulator,) = scatter.reduce.accumulators(dtype)
    value = accumulator.lift(algebra.substitute(scatter.value, inner))
    for depth, var in enumerate(reversed(inner.values())):
        value = algebra.fold(Op.ADD, const(0, value.dtype), var, ZERO, var.extent, value, not depth)
    return Gather(scatter.out, algebra.cast(value, dtype))


def followed_by(gather: Gather, epilogue: Gather | None) -> Gather:
    """With elementwise work on its result."""
    if epilogue is None:
        return gather
    return epilogue.rewritten(algebra.Rewriter({element(gather.out): gather.value}))


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op is not Op.MIN:
        return [condition]
    return [part for side in condition.args for part in conjuncts(side)]


def required_equal(statement: Statement) -> set[frozenset[Expr]]:
    """The pairs of extents that are equal wherever the statement means anything."""
    parts = (part for needed in statement.requires for part in conjuncts(needed.condition))
    return {frozenset(part.args) for part in parts if part.op is Op.EQ}


def required_to_stretch(statement: Statement) -> set[tuple[Expr, Expr]]:
    """The pairs of extents of which the first is 1 or equal to the second."""
    parts = (part for needed in statement.requires for part in conjuncts(needed.condition))
    choices = (part.args for part in parts if part.op is Op.MAX)
    return {
        (unit.args[0], same.args[same.args[0] is unit.args[0]])
        for same, unit in choices
        if same.op is unit.op is Op.EQ and unit.args[1] is ONE and unit.args[0] in same.args
    }


def row_axes(scatter: Scatter) -> dict[Expr, int]:
    """The variables that are a coordinate themselves and appear in no other, each with its axis.

    Along these the index is broadcast: one index moves a whole row.
    """
    return {
        var: axis
        for var, axis in separated(scatter).items()
        if scatter.coords[axis] is var and sum(var in c.variables for c in scatter.coords) == 1
    }


def element(buffer: Buffer) -> Expr:
    """`buffer[p]` over the buffer's own shape."""
    return load(buffer, variables(buffer.shape))


def copied(value: Expr, shape: Shape) -> Buffer | None:
    """The buffer that a value over `shape` is a plain copy of, if there is one."""
    if value.op is Op.LOAD and value.payload.shape == shape and value is element(value.payload):
        source: Buffer = value.payload
        return source
    return None


def permutation(value: Expr, domain: Shape) -> tuple[int, ...] | None:
    """If the value is a transpose of a whole buffer, that buffer's axis for each variable."""
    if value.op is not Op.LOAD or value.payload.rank != len(domain):
        return None
    source: Buffer = value.payload
    unit_axes = (axis for axis, extent in enumerate(source.shape) if extent is ONE)
    axes = []
    for var in domain:
        if var.extent is ONE:
            axis = next(unit_axes, None)
        else:
            axis = value.args.index(var) if var in value.args else None
        if axis is None or source.shape[axis] is not var.extent:
            return None
        axes.append(axis)
    return None if value.has(Op.CHECKED) else tuple(axes)


def is_data_dependent(expr: Expr) -> bool:
    """Whether a load's position comes from another load."""
    return expr.op is Op.LOAD and any(coord.has(Op.LOAD) for coord in expr.args)
