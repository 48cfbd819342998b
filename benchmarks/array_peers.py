"""Every way that we know to do each cell's job with NumPy, PyTorch, JAX and their companions."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpy_groupies
import scipy.sparse
import torch
import torch_scatter

from strew.arrays.operands import as_tensor

jax.config.update("jax_enable_x64", True)
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000

Peers = Iterator[tuple[str, Callable[[], object]]]


@dataclass
class Job:
    """For a gather and for `propagate`, `values` has a row for each of the `size` segments."""

    name: str
    values: np.ndarray
    ids: np.ndarray
    size: int
    is_sorted: bool
    source: np.ndarray | None = None
    weight: np.ndarray | None = None


def _column(vector, like):
    return vector.reshape(-1, *[1] * (like.ndim - 1))


def _numpy_reduce(ufunc, start, values, ids, size):
    out = np.full((size, *values.shape[1:]), start, values.dtype)
    ufunc.at(out, ids, values)
    return out


def numpy_peers(job: Job) -> Peers:
    v, ids, size, name = job.values, job.ids, job.size, job.name
    if name == "take":
        yield "NumPy", lambda: v.take(ids, 0)
    elif name == "gather_elements":
        yield "NumPy", lambda: np.take_along_axis(v, ids, 0)
    elif name == "gather_nd":
        yield "NumPy", lambda: v[ids[:, 0]]
    elif name == "replace":

        def assign():
            out = np.zeros((size, *v.shape[1:]), v.dtype)
            out[ids] = v
            return out

        yield "NumPy", assign
    if v.ndim > 1 or v.dtype.itemsize < 4:  # for rows, `ufunc.at` takes ten times as long
        return
    if name == "sum":
        yield "NumPy", lambda: _numpy_reduce(np.add, 0, v, ids, size)
        yield "NumPy", lambda: np.bincount(ids, v, size)
    elif name == "max" and v.dtype.kind == "f":
        yield "NumPy", lambda: _numpy_reduce(np.maximum, -np.inf, v, ids, size)
    if name in ("sum", "mean", "max", "argmax", "replace"):
        func = "last" if name == "replace" else name
        yield "groupies", lambda: numpy_groupies.aggregate_nb(ids, v, func, size)


def _spread(ids, like):
    return _column(ids, like).expand_as(like)


def _blank(values, size):
    return values.new_zeros(size, *values.shape[1:])


def _torch_sum(v, ids, size):
    return _blank(v, size).scatter_add_(0, _spread(ids, v), v)


def _torch_max(v, ids, size):
    return _blank(v, size).scatter_reduce_(0, _spread(ids, v), v, "amax", include_self=False)


def _torch_mean(v, ids, size):
    counts = _torch_sum(v.new_ones(len(ids)), ids, size).clamp_(min=1)
    return _torch_sum(v, ids, size) / _column(counts, v)


def _torch_argmax(v, ids, size):
    places = _column(torch.arange(len(ids)), v)
    places = places.where(v == _torch_max(v, ids, size).index_select(0, ids), len(ids))
    return _blank(places, size).scatter_reduce_(
        0, _spread(ids, v), places, "amin", include_self=False
    )


def _torch_softmax(v, ids, size):
    powers = (v - _torch_max(v, ids, size).index_select(0, ids)).exp_()
    return powers.div_(_torch_sum(powers, ids, size).index_select(0, ids))


def _torch_propagate(x, ids, size, source, weight):
    return _torch_sum(x.index_select(0, source) * _column(weight, x), ids, size)


_TORCH = {
    "sum": [_torch_sum, lambda v, ids, size: _blank(v, size).index_add_(0, ids, v)],
    "mean": [_torch_mean],
    "max": [_torch_max],
    "argmax": [_torch_argmax],
    "softmax": [_torch_softmax],
    "replace": [
        lambda v, ids, size: _blank(v, size).index_copy_(0, ids, v),
        lambda v, ids, size: _blank(v, size).scatter_(0, _spread(ids, v), v),
    ],
    "propagate": [_torch_propagate],
    "take": [lambda v, ids, size: v.index_select(0, ids)],
    "gather_elements": [lambda v, ids, size: v.gather(0, ids)],
    "gather_nd": [lambda v, ids, size: v[ids[:, 0]]],
}


@functools.cache
def _compiled(function):
    return torch.compile(function, dynamic=True)


def torch_peers(job: Job) -> Peers:
    v, ids, size, name = as_tensor(job.values), as_tensor(job.ids), job.size, job.name
    edges = [] if job.source is None else [as_tensor(job.source), as_tensor(job.weight)]
    for function in _TORCH[name]:
        yield "PyTorch", functools.partial(function, v, ids, size, *edges)
    yield "compiled", functools.partial(_compiled(_TORCH[name][0]), v, ids, size, *edges)
    if name in ("sum", "mean", "max", "argmax", "softmax"):
        pick = (lambda pair: pair[name == "argmax"]) if name in ("max", "argmax") else lambda r: r
        kind = name.removeprefix("arg")
        scatter = getattr(torch_scatter, f"scatter_{kind}")
        yield "torch_scatter", lambda: pick(scatter(v, ids, 0, dim_size=size))
        if job.is_sorted and name != "softmax":
            segment = getattr(torch_scatter, f"segment_{kind}_coo")
            yield "torch_scatter", lambda: pick(segment(v, ids, dim_size=size))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jax(name, size, is_sorted, v, ids, source=None, weight=None):
    def reduced(how, terms):
        return getattr(jax.ops, f"segment_{how}")(terms, ids, size, indices_are_sorted=is_sorted)

    def softmax():
        powers = jnp.exp(v - reduced("max", v)[ids])
        return powers / reduced("sum", powers)[ids]

    def argmax():
        places = _column(jnp.arange(len(ids), dtype="int32"), v)
        return reduced("min", jnp.where(v == reduced("max", v)[ids], places, len(ids)))

    return {
        "sum": lambda: reduced("sum", v),
        "mean": lambda: reduced("sum", v) / _column(reduced("sum", jnp.ones(len(ids), v.dtype)), v),
        "max": lambda: reduced("max", v),
        "argmax": argmax,
        "softmax": softmax,
        "replace": lambda: jnp.zeros((size, *v.shape[1:]), v.dtype).at[ids].set(v),
        "propagate": lambda: reduced("sum", v[source] * _column(weight, v)),
        "take": lambda: v[ids],
        "gather_elements": lambda: jnp.take_along_axis(v, ids, 0),
        "gather_nd": lambda: v[ids[:, 0]],
    }[name]()


def jax_peers(job: Job) -> Peers:
    arrays = [
        jnp.asarray(a) for a in (job.values, job.ids, job.source, job.weight) if a is not None
    ]
    yield "JAX", lambda: _jax(job.name, job.size, job.is_sorted, *arrays).block_until_ready()


def csr_peers(job: Job) -> Peers:
    """A sparse matrix that is built beforehand, with repeated edges kept apart."""
    order = np.argsort(job.ids, kind="stable")
    offsets = np.searchsorted(job.ids[order], np.arange(job.size + 1)).astype("i")
    parts = (offsets, job.source[order].astype("i"), job.weight[order])
    shape = (job.size, job.size)
    matrix, x = scipy.sparse.csr_array(parts[::-1], shape), as_tensor(job.values)
    tensor = torch.sparse_csr_tensor(*map(as_tensor, parts), shape)
    yield "SciPy CSR", lambda: matrix @ job.values
    yield "PyTorch CSR", lambda: tensor @ x


def peers(job: Job) -> Peers:
    if job.name == "prepared":
        yield from csr_peers(job)
        return
    for family in (numpy_peers, torch_peers, jax_peers):
        yield from family(job)
