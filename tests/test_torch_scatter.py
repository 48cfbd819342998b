"""The replacement for torch_scatter, against plain loops in eager PyTorch."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from scatter_calls import NAMES, draw, outcome

import strew.torch
import strew.torch_scatter as ts
from strew.runtime import ort
from strew.torch_scatter.utils import broadcast

INF, NAN = math.inf, math.nan


def groups(name, src, index, dim):
    """The axis, and each position's group along it. Outside `indptr` that is -1."""
    axis = index.dim() - 1 if name.endswith(("coo", "csr")) else dim % src.dim()
    shape = list(src.shape)
    if name.endswith("csr"):
        count = int(index.max()) if name == "gather_csr" else shape[axis]
        ids = (index[..., None, :] <= torch.arange(count)[:, None]).sum(-1) - 1
        index = ids.where(ids < index.shape[-1] - 1, -1)
    shape[axis] = index.shape[-1] if name.startswith("gather") else shape[axis]
    return axis, broadcast(index, torch.empty(shape), axis)


def reduced(how, values, old, unbiased):
    """`old` has the element of `out`, if that counts."""
    both = torch.cat([old, values])
    if how in ("sum", "add", "mean"):
        return both.sum() / (max(len(values), 1) if how == "mean" else 1)
    if how == "std":
        squares = torch.cat([old, (values - values.mean()) ** 2]).sum()
        return (squares / max(len(values) - unbiased, 1)).sqrt() if squares else squares
    if how == "mul":
        return both.prod()
    return getattr(both, how)(*[0] * (how == "logsumexp")) if len(both) else both.sum()


def by_loops(name):
    def function(src, index, dim=-1, out=None, dim_size=None, reduce=None, unbiased=True):
        axis, ids = groups(name, src, index, dim)
        if name.startswith("gather"):
            return src.gather(axis, ids) if out is None else out.copy_(src.gather(axis, ids))
        how, is_csr = reduce or name.split("_")[1], name.endswith("csr")
        size = index.shape[-1] - 1 if is_csr else dim_size or int(ids.max()) + 1
        values, ids = src.movedim(axis, -1), ids.movedim(axis, -1)
        if "softmax" in name:
            same = ids[..., None] == ids[..., None, :]
            logs = values - values[..., None, :].where(same, -INF).logsumexp(-1)
            return (logs if how == "log" else logs.exp()).movedim(-1, axis)
        shape = (*values.shape[:-1], size if out is None else out.shape[axis])
        before = None if out is None or is_csr else out.movedim(axis, -1).clone()
        results, arg = [], torch.full(shape, src.shape[axis])
        for *place, group in itertools.product(*map(range, shape)):
            (members,) = (ids[*place] == group).nonzero().T
            old = src.new_empty(0) if before is None else before[*place, group][None]
            results.append(reduced(how, own := values[*place][members], old, unbiased))
            arg[*place, group] = next(iter(members[own == results[-1]]), src.shape[axis])
        result = torch.stack(results).view(shape).movedim(-1, axis)
        result = result if out is None else out.copy_(result)
        return (
            (result, arg.movedim(-1, axis)) if reduce is None and how in ("min", "max") else result
        )

    return function


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(name):
    for seed in range(8):
        args, kwargs = draw(name, seed, [torch.float32, torch.float64][seed % 2])
        if name == "scatter_std":
            kwargs.pop("out", None)
        ours, expected = (outcome(f, args, kwargs) for f in (getattr(ts, name), by_loops(name)))
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_all_of_the_package_is_there():
    assert len(set(NAMES)) == 25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_extremes_that_the_package_gets_wrong(dtype):
    lowest = torch.finfo(dtype).min
    src = torch.tensor([lowest, -INF, 1, NAN, 3, 3, -2, -1], dtype=dtype)
    index = torch.tensor([0, 1, 2, 2, 3, 3, 5, 5])
    expected = torch.tensor([lowest, -INF, NAN, 3, 0, -1], dtype=dtype)
    for sign, function in [(1, ts.scatter_max), (-1, ts.scatter_min)]:
        values, arg = function(sign * src, index)
        torch.testing.assert_close(values, sign * expected, equal_nan=True, rtol=0, atol=0)
        assert arg.tolist() == [0, 1, 3, 4, 8, 7]
    assert ts.scatter_logsumexp(src, index)[[1, 4]].tolist() == [-INF, 0]


@pytest.mark.parametrize(
    "name", ["scatter_std", "scatter_log_softmax", "scatter_mul", "scatter_max"]
)
def test_second_gradients(name):
    torch.manual_seed(0)
    src = torch.randn(7, 2).double().requires_grad_()
    index = torch.tensor([0, 2, 0, 2, 2, 3, 3])
    assert torch.autograd.gradgradcheck(lambda s: getattr(ts, name)(s, index, 0), src)


def test_integer_means_round_as_in_the_package():
    src, index = torch.tensor([-1, -2]), torch.tensor([0, 0])
    assert ts.scatter_mean(src, index).tolist() == [-2]
    assert ts.segment_coo(src, index, reduce="mean").tolist() == [-1]
    assert ts.segment_mean_csr(src, torch.tensor([0, 2, 2])).tolist() == [-1, 0]


def test_bad_arguments():
    src = torch.ones(3, 2)
    with pytest.raises(IndexError, match="index 5"):
        ts.scatter_max(src, torch.tensor([0, 5, 1]), 0, dim_size=2)
    with pytest.raises(ValueError, match="must not decrease"):
        ts.segment_csr(src, torch.tensor([0, 2, 1]))
    with pytest.raises(ValueError, match=r"index must have the leading extents of \[3, 2\]"):
        ts.scatter_sum(src, torch.tensor([0, 1]), 0)
    with pytest.raises(ValueError, match="reduce must be one of"):
        ts.scatter(src, torch.tensor([0, 1]), reduce="median")


def test_empty_sources():
    src, index = torch.ones(0, 2, requires_grad=True), torch.zeros(0, dtype=torch.long)
    assert ts.scatter_mean(src, index, 0).shape == (0, 2)
    values, arg = ts.scatter_max(src, index, 0, dim_size=2)
    assert not values.any() and not arg.any() and values.shape == (2, 2)
    assert torch.autograd.grad(values.sum(), src)[0].shape == (0, 2)
    assert ts.segment_csr(src, torch.tensor([0, 0])).tolist() == [[0, 0]]


class Pooling(torch.nn.Module):
    def forward(self, x, index):
        best, arg = ts.scatter_max(x, index, dim=0)
        return best, arg, ts.scatter_mean(x, index, dim=0, dim_size=x.shape[0] // 2)


def test_exports_and_compiles_for_any_size():
    torch.manual_seed(0)
    example, other = ((torch.randn(n, 40), torch.randint(n // 4, (n,))) for n in (20, 3000))
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    model = strew.torch.export(Pooling().eval(), example, dynamic_shapes=shapes).model_proto
    results = ort.reference(model, threads=2).run(
        {"x": other[0].numpy(), "index": other[1].numpy()}
    )
    for actual, expected in zip(results, Pooling()(*other), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    compiled = torch.compile(Pooling(), backend="strew", fullgraph=True)
    for args in (example, other):
        torch.testing.assert_close(compiled(*args), Pooling()(*args))


def test_every_function_traces_with_dynamic_shapes():
    calls = [(getattr(ts, name), *draw(name, 3)) for name in NAMES]

    def everything(calls):
        return [function(*args, **kwargs) for function, args, kwargs in calls]

    calls = [
        (f, args, {k: v for k, v in kwargs.items() if k != "out"}) for f, args, kwargs in calls
    ]
    compiled = torch.compile(everything, backend="strew", dynamic=True, fullgraph=True)
    torch.testing.assert_close(compiled(calls), everything(calls))


class Sized(torch.nn.Module):
    def forward(self, x, index):
        sums = ts.scatter_add(x, index, 0, dim_size=index.max() + 2)
        return (
            sums,
            strew.at(x)[index].add(x.shape[0]),
            strew.segment_reduce(x, index, index.max().item() + 1),
        )


def test_sizes_that_depend_on_data():
    example, other = ((torch.randn(n, 2), torch.arange(n) // 2) for n in (6, 9))
    exported = torch.export.export(
        Sized(), example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2
    )
    for module in (
        exported.module(),
        torch.compile(Sized(), backend="strew", fullgraph=True, dynamic=True),
    ):
        torch.testing.assert_close(module(*other), Sized()(*other))


def test_install():
    program = """
import strew.torch_scatter
strew.torch_scatter.install()
import torch, torch_scatter
from torch_scatter.composite import scatter_softmax
from torch_scatter.utils import broadcast
print(torch_scatter.scatter_add(torch.ones(2), torch.tensor([1, 1])).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[0.0, 2.0]\n"
