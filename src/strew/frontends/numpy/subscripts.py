"""`at(data)[key]`. A key's form is fixed in the plan; its arrays and slice bounds are not."""

from strew.frontends.numpy.arguments import update_of
from strew.ir import algebra, dtypes, indexing, reductions, subscripts
from strew.ir.composer import Composer
from strew.ir.expr import Buffer, Expr, const, load, variables
from strew.ir.facts import element
from strew.ir.indexing import Selection

# For each item: None, "...", the name of an array, or a slice's (has start, has stop, step).
Form = tuple[str | tuple[bool, bool, int] | None, ...]


def _key(
    form: Form, bounds: tuple[Expr, ...], arrays: dict[str, Buffer]
) -> list[subscripts.Subscript]:
    numbers = iter(bounds)

    def item(entry: str | tuple[bool, bool, int] | None) -> subscripts.Subscript:
        if isinstance(entry, tuple):
            start, stop = (next(numbers) if is_given else None for is_given in entry[:2])
            return subscripts.Slice(start, stop, const(entry[2]))
        return None if entry is None else ... if entry == "..." else arrays[entry]

    return list(map(item, form))


def _only_mask(compose: Composer, data: Buffer, key: list[subscripts.Subscript]) -> Buffer | None:
    mask = key[0] if len(key) == 1 else None
    if not isinstance(mask, Buffer) or mask.dtype != dtypes.BOOL or not 0 < mask.rank <= data.rank:
        return None
    return subscripts.fitted_mask(compose, mask, data, 0)


def get(compose: Composer, form: Form, *bounds: Expr, data: Buffer, **arrays: Buffer) -> Buffer:
    key = _key(form, bounds, arrays)
    if (mask := _only_mask(compose, data, key)) and data.strides is None:
        flat = compose.flatten(mask)  # then a position is one number, and needs no division
        data = compose.reshape(data, (*flat.shape, *data.shape[mask.rank :]))
        key = [flat]
    return compose.read(indexing.read(data, subscripts.select(compose, data, key)))


def update(
    compose: Composer,
    form: Form,
    reduce: str,
    include_self: bool,
    *bounds: Expr,
    data: Buffer,
    values: Buffer,
    **arrays: Buffer,
) -> Buffer:
    key, how = _key(form, bounds, arrays), reductions.named(reduce)
    indexing.check_reduction(how, data.dtype)
    mask = None if values.rank else _only_mask(compose, data, key)
    if mask and (mask.rank == data.rank or compose.program.is_for_graph):  # nothing need be counted
        domain = variables(data.shape)
        value = update_of(compose, element(values), data.dtype, how, "values")
        value = algebra.cast(how.of(*[element(data)] * bool(include_self), value), data.dtype)
        value = algebra.where(load(mask, domain[: mask.rank]), value, element(data))
        return compose.write(indexing.assign(data, Selection(data.shape, domain), value))
    selection = subscripts.select(compose, data, key)
    value = update_of(
        compose, subscripts.assigned(compose, values, selection.shape), data.dtype, how, "values"
    )
    return compose.write(indexing.assign(data, selection, value, how, include_self, is_wide=True))
