"""ONNX's gathers and scatters."""

from strew.errors import DTypeError, InputError, ModelError
from strew.frontends.onnx.call import Call, Lowering, NotDescribed, fixed
from strew.ir import algebra, dtypes, indexing, movement, reductions
from strew.ir.expr import Buffer, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.indexing import Selection, Write
from strew.ir.movement import Read, normalize_axis, same_shape
from strew.ir.polynomial import product, total
from strew.ir.statements import Requirement

REDUCTIONS = {
    "none": reductions.REPLACE,
    "add": reductions.SUM,
    "mul": reductions.PROD,
    "max": reductions.MAX,
    "min": reductions.MIN,
    "mean": reductions.MEAN,
}


def _elements(call: Call) -> Selection:
    return indexing.elements(call.tensor(0), call.tensor(1), call.attribute("axis", 0))


def _tuples(call: Call) -> Selection:
    data, indices = call.tensor(0), call.tensor(1)
    if indices.rank:
        fixed(indices.shape[-1])
    return indexing.tuples(data, indices, call.attribute("batch_dims", 0))


def _scatter(call: Call, selection: Selection) -> Write:
    name = call.attribute("reduction", "none")
    if name not in REDUCTIONS:
        raise ModelError(f"the reduction {name!r} is not one of {', '.join(REDUCTIONS)}")
    data = call.tensor(0)
    if call.program.is_for_graph and name != "none" and dtypes.kind(data.dtype) == "complex":
        raise NotDescribed(data.rank)  # ONNX's arithmetic operators take no complex numbers
    return indexing.write(data, selection, call.tensor(2), REDUCTIONS[name])


def _gather(call: Call) -> Read:
    data = call.tensor(0)
    return indexing.read(data, indexing.along_axis(data, call.tensor(1), call.attribute("axis", 0)))


def _tensor_scatter(call: Call) -> Write:
    cache, update = call.tensor(0), call.tensor(1)
    axis = normalize_axis(call.attribute("axis", -2), cache.rank)
    mode = call.attribute("mode", "linear")
    if axis == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    if mode not in ("linear", "circular"):
        raise ModelError(f"the mode {mode!r} is neither 'linear' nor 'circular'")
    if update.rank != cache.rank:
        raise InputError(f"the update has rank {update.rank}, but the cache has rank {cache.rank}")
    length = cache.shape[axis]
    shape = (*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :])
    requires = [
        Requirement(
            algebra.less_equal(shape[axis], length),
            f"an update of shape {{}} is longer on axis {axis} than the cache of shape {{}}",
            (update.shape, cache.shape),
        )
    ]
    coords = list(variables(shape))
    if call.has(2):
        starts = call.tensor(2)
        indexing.check_index_type(starts)
        fits = same_shape(starts.shape, shape[:1]) if starts.rank == 1 else const(0, dtypes.BOOL)
        message = "write_indices have shape {}, expected {}"
        requires.append(Requirement(fits, message, (starts.shape, shape[:1])))
        start = algebra.cast(load(starts, coords[:1] * starts.rank), dtypes.INT64)
        if mode == "circular":
            coords[axis] = algebra.mod(total(algebra.mod(start, length), coords[axis]), length)
        else:
            coords[axis] = algebra.checked(total(start, coords[axis]), length)
    selection = Selection(shape, tuple(coords), tuple(requires))
    return indexing.write(cache, selection, update, reductions.REPLACE)


def _max_unpool(call: Call) -> Write:
    values, indices = call.tensor(0), call.tensor(1)
    indexing.check_index_type(indices)
    if dtypes.kind(values.dtype) != "float":
        raise DTypeError(f"X must be floating point, but is {values.dtype}")
    if indices.rank != values.rank:
        raise InputError(f"I has rank {indices.rank}, but X has rank {values.rank}")
    wanted = _unpooled_shape(call, values)
    if call.has(2):
        wanted = call.numbers(2)
        if len(wanted) != values.rank:
            raise InputError(
                f"output_shape has {len(wanted)} extents, but X has rank {values.rank}"
            )
    shape, valid = movement.as_extents(wanted)
    fits = Requirement(
        same_shape(indices.shape, values.shape),
        "I has shape {}, but X has shape {}",
        (indices.shape, values.shape),
    )
    domain = variables(values.shape)
    coords = algebra.unflatten(algebra.checked(load(indices, domain), product(*shape)), shape)
    zero = const(0, values.dtype)
    return Write(shape, zero, domain, coords, element(values), requires=(valid, fits))


def _unpooled_shape(call: Call, values: Buffer) -> Shape:
    kernel = call.attribute("kernel_shape")
    spatial = values.rank - 2
    strides = call.attribute("strides", [1] * spatial)
    pads = call.attribute("pads", [0] * (2 * spatial))
    if (len(kernel), len(strides), len(pads)) != (spatial, spatial, 2 * spatial):
        raise InputError(f"kernel_shape, strides or pads do not fit X of rank {values.rank}")
    extents = (
        total(product(extent, const(stride)), const(size - stride - before - after))
        for extent, size, stride, before, after in zip(
            values.shape[2:], kernel, strides, pads[:spatial], pads[spatial:], strict=True
        )
    )
    return (*values.shape[:2], *extents)


GATHERS: dict[str, Lowering] = {
    "Gather": _gather,
    "GatherElements": lambda call: indexing.read(call.tensor(0), _elements(call)),
    "GatherND": lambda call: indexing.read(call.tensor(0), _tuples(call)),
}

SCATTERS: dict[str, Lowering] = {
    "ScatterElements": lambda call: _scatter(call, _elements(call)),
    "ScatterND": lambda call: _scatter(call, _tuples(call)),
    "TensorScatter": _tensor_scatter,
    "MaxUnpool": _max_unpool,
}
SCATTERS["Scatter"] = SCATTERS["ScatterElements"]
