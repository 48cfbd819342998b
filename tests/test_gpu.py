"""The tests of the array functions again, on Triton's kernels: on a GPU, or in its interpreter."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scatter_calls
import test_arrays
import test_compile
import test_gradients
import torch
from helpers import DEVICE, assert_same, small_numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils._pytree import tree_map
from triton.runtime.jit import mangle_type

import strew
import strew.torch_scatter
from strew.arrays import plans
from strew.backends.gpu import kernel, schedules
from strew.torch import compiling

few = settings(max_examples=settings().max_examples // 3)


@contextlib.contextmanager
def on_triton():
    plans.recent.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREW_BACKEND", "triton")
        yield
    plans.recent.clear()


@pytest.fixture
def forced():
    with on_triton():
        yield


def moved(value):
    """With its gaps and its broadcast axes."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value if min(value.strides, default=0) >= 0 else value.copy("K"))
    if not isinstance(value, torch.Tensor):
        return value
    memory = value.new_empty(0).set_(value.untyped_storage()).to(DEVICE)
    view = memory.as_strided(value.shape, value.stride(), value.storage_offset())
    return view.detach().requires_grad_(value.requires_grad)


class Moving:
    """Strew's functions, with their arrays taken to the device and back."""

    def __getattr__(self, name):
        def call(*args, **kwargs):
            result = getattr(strew, name)(*tree_map(moved, args), **tree_map(moved, kwargs))
            if not isinstance(result, torch.Tensor):
                return result
            return result.cpu() if isinstance(args[0], torch.Tensor) else result.cpu().numpy()

        return call


@pytest.fixture
def moving(forced, low_thresholds, monkeypatch):
    monkeypatch.setattr(test_arrays, "strew", Moving())
    monkeypatch.setattr(schedules, "_SMALL_RESULT", 8)


@pytest.mark.parametrize(
    "test",
    [
        test_arrays.test_elements_agree_with_pytorch,
        test_arrays.test_tuples_and_take_agree_with_numpy,
        test_arrays.test_segments_agree_with_numpy,
        test_arrays.test_propagate_agrees_with_numpy,
    ],
)
def test_the_array_functions(moving, test):
    test()


@few
@given(
    test_arrays.seeds,
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=5),
    st.sampled_from(test_arrays.TYPES),
    st.sampled_from(list(test_arrays.METHODS)),
)
def test_subscripts_in_place(moving, rng, shape, dtype, reduce):
    data, key = small_numbers(rng, shape, dtype), test_arrays.random_key(rng, shape)
    try:
        values = small_numbers(rng, np.shape(data[key]), dtype)
    except IndexError:
        return
    tensor = moved(test_arrays.laid_out(rng, data.copy()))
    selection = strew.at(tensor)[tuple(map(moved, key))]
    assert_same(selection.get().cpu(), data[key])
    assert getattr(selection, test_arrays.METHODS[reduce])(values, out=tensor) is tensor
    assert_same(tensor.cpu(), test_arrays.updated(data, key, values, reduce))


def test_a_single_element_gets_a_single_lane(forced, monkeypatch):
    """Lanes that all add to one place would race on a device, though not in the interpreter."""
    tilings, tiling = [], kernel.Kernel._tiling
    monkeypatch.setattr(
        kernel.Kernel, "_tiling", lambda *a: tilings.append(tiling(*a)) or tilings[-1]
    )
    assert strew.at(torch.zeros(8, dtype=torch.int16, device=DEVICE))[3].add(1).sum() == 1
    assert tilings[-1] == (1, 1, 1)


def test_values_that_overlap_the_result(forced):
    x = torch.arange(5.0, device=DEVICE)
    assert strew.at(x)[1:].add(x[:-1], out=x).tolist() == [0, 1, 3, 5, 7]


def with_gradients(call, tensors):
    out = call(*tensors)
    return out, torch.autograd.grad(out.sin().sum(), tensors, materialize_grads=True)


@pytest.mark.parametrize("name", test_gradients.CALLS)
def test_gradients_match_the_cpus(name):
    call, tensors = test_gradients.CALLS[name], test_gradients.inputs(torch.float32)
    expected = with_gradients(call, tensors)
    with on_triton():
        actual = with_gradients(call, list(map(moved, tensors)))
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("name", scatter_calls.NAMES)
def test_torch_scatter_matches_the_cpus(name):
    for seed, dtype in enumerate([torch.float32, torch.bfloat16, torch.float64]):
        call = getattr(strew.torch_scatter, name), *scatter_calls.draw(name, seed, dtype)
        expected = scatter_calls.outcome(*call)
        with on_triton():
            actual = scatter_calls.outcome(*tree_map(moved, call))
        torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)


@pytest.mark.parametrize("name", ["amax", "dot", "slices", "mask", "two uses"])
def test_torch_compile(forced, name):
    torch.compiler.reset()
    program = test_compile.PROGRAMS[name]
    t, r = (moved(torch.randn(n, 40, dtype=torch.float64, requires_grad=True)) for n in (5, 90))
    args = t, torch.randint(5, (90,), device=DEVICE), r
    test_compile.assert_like_eager(
        program, torch.compile(program, backend=compiling.backend), args, [t, r]
    )


@pytest.mark.parametrize("reduce", ["replace", "sum", "max"])
@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_bad_index_raises_and_changes_nothing(forced, reduce, bad):
    x, ids = torch.zeros(4, 2, device=DEVICE), torch.tensor([[1], [bad]], device=DEVICE)
    with pytest.raises(IndexError, match=rf"index {bad} at indices\[1, 0\] .* extent 4"):
        strew.scatter_nd(x, ids, 1, reduce, out=x)
    with pytest.raises(IndexError):
        strew.take(x[:0], ids)
    assert strew.scatter_nd(x, ids[:1], 1, reduce).sum() == 2


def test_a_prepared_graph_does_not_wait_for_the_host(forced, monkeypatch):
    torch.manual_seed(0)
    x = torch.randn(40, 3, device=DEVICE)
    (source, target) = torch.randint(40, (2, 900), device=DEVICE)
    target[::2] = 7
    graph, leaf = strew.prepare(target, 40, source=source), x.clone().requires_grad_()
    strew.propagate(leaf, graph)  # sorts by source, once
    with monkeypatch.context() as patch:
        for name in ("__int__", "__bool__", "item", "sort"):
            patch.setattr(torch.Tensor, name, None)
        results = strew.propagate(x, graph), strew.segment_reduce(x[source], graph)
        strew.propagate(leaf, graph).sum().backward()
    assert leaf.grad[:, 0].tolist() == source.bincount(minlength=40).tolist()
    torch.testing.assert_close(
        results, [torch.zeros_like(x).index_add_(0, target, x[source])] * 2, rtol=1e-4, atol=1e-4
    )
    with pytest.raises(IndexError):
        strew.propagate(x[:30], graph)


@pytest.mark.parametrize("width", [1, 64])
def test_the_same_bits_on_every_run(forced, width):
    torch.manual_seed(0)
    count = 3000 if DEVICE.type == "cpu" else 3_000_000
    values = torch.randn(count, width, device=DEVICE)
    ids = torch.randint(90, (count,), device=DEVICE)
    ids[::3] = 5
    first, *others = (strew.segment_reduce(values, ids) for _ in range(3))
    assert all(torch.equal(first, other) for other in others)
    exact = values.new_zeros(first.shape).double().index_add_(0, ids, values.double())
    torch.testing.assert_close(first, exact.float(), rtol=1e-4, atol=1e-6 * count)


def each_kind_of_kernel():
    ids = torch.arange(600, device=DEVICE) % 7 // 6
    flags = torch.ones(5, dtype=torch.bool, device=DEVICE)
    for dtype, reductions in {
        torch.float32: ["replace", "mean", "max", "argmin", "logsumexp"],
        torch.float64: ["logsumexp"],
        torch.float16: ["min"],
        torch.bfloat16: ["prod"],
        torch.complex64: ["prod", "mean"],
        torch.int64: ["mean"],
        torch.uint8: ["min"],
        torch.bool: ["sum"],
    }.items():
        for reduce in reductions:
            strew.segment_reduce(torch.ones(600, 3, dtype=dtype, device=DEVICE), ids, 2, reduce)
    x, weight = (torch.ones(s, device=DEVICE, requires_grad=True) for s in [(5, 40), (600,)])
    strew.propagate(x, ids, ids, weight=weight).sum().backward()
    strew.at(x.detach())[flags, ::2].set(x[0, :20].detach())
    strew.torch_scatter.segment_csr(x, torch.tensor([1, 4]))
    strew.torch_scatter.scatter_std(x.detach(), ids[:5], 0)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_kernels_compile_ahead_of_time(forced, monkeypatch, tmp_path, target):
    launches, compiled = {}, kernel._compiled

    class Recording:
        def __init__(self, source):
            self.source = source

        def __getitem__(self, grid):
            def launch(*args, **options):
                types = [
                    a if a is None else "i64" if type(a) is int else mangle_type(a) for a in args
                ]
                launches[self.source, *types[:-2], *args[-2:]] = None
                compiled(self.source)[grid](*args, **options)

            return launch

    monkeypatch.setattr(kernel, "_compiled", Recording)
    plans._plan_for.cache_clear()
    each_kind_of_kernel()
    plans._plan_for.cache_clear()
    made = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("ahead_of_time.py"), target],
        input=json.dumps([[source, rest] for source, *rest in launches]),
        env={**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        text=True,
    )
    assert int(made) == len(launches) > 30
