"""`x[key]` and `x[key] = values` where the key holds tensors, and writes under a mask."""

from strew.errors import DTypeError
from strew.frontends.aten.arguments import Lowering, Scalar, tensor
from strew.ir import algebra, dtypes, indexing, movement, subscripts
from strew.ir.composer import Composer
from strew.ir.expr import Buffer, load, variables
from strew.ir.indexing import Selection
from strew.ir.reductions import REPLACE, SUM


def _selection(compose: Composer, self: Buffer, indices: list[Buffer | None]) -> Selection:
    def subscript(index: Buffer | None) -> subscripts.Subscript:
        if index is not None and index.dtype == dtypes.UINT8:  # the older spelling of a mask
            return compose.map(lambda flag: algebra.cast(flag, dtypes.BOOL), index)
        return index or subscripts.WHOLE

    return subscripts.select(compose, self, list(map(subscript, indices)))


def index(compose: Composer, self: Buffer, indices: list[Buffer | None]) -> Buffer:
    return compose.read(indexing.read(self, _selection(compose, self, indices)))


def index_put(
    compose: Composer,
    self: Buffer,
    indices: list[Buffer | None],
    values: Scalar,
    accumulate: bool = False,
) -> Buffer:
    values = tensor(compose, values, self.dtype)
    selection = _selection(compose, self, indices)
    value = subscripts.assigned(compose, values, selection.shape)
    value = value if values.rank else algebra.cast(value, self.dtype)
    return compose.write(indexing.assign(self, selection, value, SUM if accumulate else REPLACE))


def masked_select(compose: Composer, self: Buffer, mask: Buffer) -> Buffer:
    whole, mask = _under_mask(compose, self, mask)
    return index(compose, compose.at_least_1d(whole), [compose.at_least_1d(mask)])


def _under_mask(compose: Composer, self: Buffer, mask: Buffer) -> tuple[Buffer, Buffer]:
    if mask.dtype != dtypes.BOOL:
        raise DTypeError(f"the mask must be bool, but is {mask.dtype}")
    whole = compose.read(movement.expand(self, mask.shape), self.name)
    return whole, compose.tabulate(whole.shape, lambda *_: movement.stretched(mask, whole.shape))


def masked_scatter(compose: Composer, self: Buffer, mask: Buffer, source: Buffer) -> Buffer:
    whole, mask = _under_mask(compose, self, mask)
    selection, flat = subscripts.select(compose, whole, [mask]), compose.flatten(source)
    (count,) = selection.shape
    message = "the mask selects {} elements, but the source has only {}"
    compose.require(algebra.less_equal(count, *flat.shape), message, count, *flat.shape)
    if not whole.rank:
        whole = compose.at_least_1d(whole)
        selection = subscripts.select(compose, whole, [compose.at_least_1d(mask)])
    write = indexing.assign(whole, selection, load(flat, variables(selection.shape)))
    return compose.reshape(compose.write(write), mask.shape)


SUBSCRIPTS: dict[str, Lowering] = {
    "_unsafe_index.Tensor": index,
    "_unsafe_index_put.default": index_put,
    "index.Tensor": index,
    "index_put.default": index_put,
    "masked_scatter.default": masked_scatter,
    "masked_select.default": masked_select,
}
