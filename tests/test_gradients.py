"""The array functions inside PyTorch: gradients, tracing and export."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import strew
import strew.torch
from strew.runtime import ort

IDS = torch.tensor([2, 0, 2, 2, 4, 0])
SOURCE = torch.tensor([1, 1, 3, 0, 4, 4])
EACH = torch.tensor([[2, 0, 1], [2, 2, 1], [0, 2, 1], [4, 4, 4], [2, 0, 3], [1, 1, 1]])
OFFSETS = torch.tensor([0, 2, 2, 6])
MASK = torch.tensor([True, False, True, True, False])
REDUCTIONS = ["replace", "sum", "prod", "mean", "min", "max"]

# Each takes a table of 5 x 3, rows of 6 x 3 and 6 weights.
CALLS = {
    "take": lambda t, r, w: strew.take(t, EACH),
    "take flat": lambda t, r, w: strew.take(t, IDS, None),
    "take columns": lambda t, r, w: strew.take(t.T, IDS, 1),
    "gather_elements": lambda t, r, w: strew.gather_elements(t, EACH),
    "gather_nd": lambda t, r, w: strew.gather_nd(t, EACH[:, :2] % 3),
    "scatter_nd": lambda t, r, w: strew.scatter_nd(t, IDS[:, None], r, "sum"),
    "get": lambda t, r, w: strew.at(t)[IDS, None, ::-2].get(),
    "get mask": lambda t, r, w: strew.at(t)[MASK].get(),
    "set slice": lambda t, r, w: strew.at(t)[1:4].set(r[0]),
    "mul mask": lambda t, r, w: strew.at(t)[MASK].mul(w[0]),
    "max mask": lambda t, r, w: strew.at(t)[MASK].max(w[0]),
    "add column": lambda t, r, w: strew.at(t)[IDS].add(w[:, None]),
    "add number": lambda t, r, w: strew.at(t)[[0, 0]].add(2),
    "in place": lambda t, r, w: strew.at(c := t.clone())[IDS].mul(r, out=c),
    "softmax": lambda t, r, w: strew.segment_softmax(r, IDS),
    "softmax offsets": lambda t, r, w: strew.segment_softmax(r, offsets=OFFSETS),
    "logsumexp": lambda t, r, w: strew.segment_reduce(r, IDS // 2, 3, "logsumexp"),
    "mean offsets": lambda t, r, w: strew.segment_reduce(r, offsets=OFFSETS, reduce="mean"),
    "broadcast": lambda t, r, w: strew.segment_reduce(w[:, None].expand(6, 3), IDS, 5, "prod"),
    "one weight": lambda t, r, w: strew.propagate(t, SOURCE, IDS, weight=w[0]),
    "weight rows": lambda t, r, w: strew.propagate(t, SOURCE, IDS, weight=r),
}
for how in REDUCTIONS:
    CALLS[f"segment {how}"] = lambda t, r, w, how=how: strew.segment_reduce(r, IDS, 5, how)
    CALLS[f"propagate {how}"] = lambda t, r, w, how=how: strew.propagate(t, SOURCE, IDS, 5, w, how)
    for own in (True, False):
        CALLS[f"elements {how} {own}"] = lambda t, r, w, how=how, own=own: strew.scatter_elements(
            t, EACH, r, 0, how, own
        )


def inputs(dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=dtype, requires_grad=True) for s in [(5, 3), (6, 3), (6,)]]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, t, r, w):
        return self.function(t, r, w)


@pytest.mark.parametrize("name", CALLS)
def test_gradients_of_both_orders(name):
    assert gradcheck(CALLS[name], inputs())
    assert gradgradcheck(CALLS[name], inputs(), fast_mode=True)


@pytest.mark.parametrize("whole", [False, True])
def test_gradients_through_a_prepared_graph(whole):
    graph = strew.prepare(IDS, 5, source=SOURCE if whole else None)
    edges = [graph] if whole else [SOURCE, graph]

    def layer(t, r, w):
        return strew.propagate(t, *edges, weight=strew.segment_softmax(w, graph), reduce="mean")

    assert gradcheck(layer, inputs())
    assert gradgradcheck(layer, inputs(), fast_mode=True)


def test_gradient_of_a_broadcast_leaf_and_of_zeros_in_a_product():
    leaf = torch.tensor(2.0).expand(6).requires_grad_()
    strew.segment_reduce(leaf, IDS, 5, "prod").sum().backward()
    assert leaf.grad.tolist() == [4, 2, 4, 4, 1, 2]
    values = torch.tensor([0.0, 0, 2, 3, 0, 0], dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda v: strew.segment_reduce(v, IDS, 5, "prod"), values)
    assert gradgradcheck(lambda v: strew.segment_reduce(v, IDS, 5, "prod"), values)


def test_equal_maxima_share_the_gradient():
    values = torch.tensor([1.0, 5, 1, 0, 3, 5], requires_grad=True)
    strew.segment_reduce(values, IDS, reduce="max").sum().backward()
    assert values.grad.tolist() == [0.5, 0.5, 0.5, 0, 1, 0.5]


@pytest.mark.parametrize("name", ["take", "segment mean", "propagate sum"])
def test_complex_gradients(name):
    assert gradcheck(CALLS[name], inputs(torch.complex128))


@pytest.mark.parametrize("width", [1, 7, 64, 100])
def test_large_gradients_match_eager(width):
    torch.manual_seed(0)
    x = torch.randn(3000, width, requires_grad=True)
    w = torch.randn(40_000, requires_grad=True)
    source, target = torch.randint(3000, (2, 40_000))
    expected = torch.zeros_like(x).index_add(0, target, x[source] * w[:, None])
    slope = torch.randn_like(x)
    ours = torch.autograd.grad(strew.propagate(x, source, target, weight=w), (x, w), slope)
    torch.testing.assert_close(
        ours, torch.autograd.grad(expected, (x, w), slope), rtol=1e-4, atol=1e-4
    )


def test_a_sum_keeps_nothing_but_its_ids_for_the_gradient():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        strew.segment_reduce(inputs()[1], IDS, 5)
    assert [tensor.dtype for tensor in saved] == [torch.int64]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls += [(operator, args)] * (operator.namespace == "strew")
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "name",
    [
        *"take gather_elements gather_nd scatter_nd get softmax broadcast logsumexp".split(),
        *("set slice", "propagate max", "elements mean False"),
    ],
)
def test_opcheck(name):
    with Recorder() as recorder:
        CALLS[name](*inputs()).sum().backward()
    assert len(recorder.calls) == 2
    for operator, (tensors, *rest) in recorder.calls:
        tensors = [t.detach().clone().requires_grad_(t.is_floating_point()) for t in tensors]
        torch.library.opcheck(operator, (tensors, *rest))


@pytest.mark.parametrize("backend", ["aot_eager", "strew"])
@pytest.mark.parametrize(
    "name", ["get mask", "add number", "in place", "softmax", "mean offsets", "propagate max"]
)
def test_under_torch_compile(name, backend):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], backend=backend, fullgraph=True, dynamic=True)
    results = []
    for call in (CALLS[name], compiled):
        out = call(*(given := inputs()))
        results.append([out, torch.autograd.grad(out.sin().sum(), given, materialize_grads=True)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "name",
    ["get", "get mask", "softmax", "logsumexp", "mean offsets", "propagate max", "segment replace"],
)
def test_exports_to_standard_onnx(name):
    args = tuple(tensor.detach() for tensor in inputs(torch.float32))
    model = strew.torch.export(Function(CALLS[name]).eval(), args, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    feed = {
        value.name: tensor.numpy() for value, tensor in zip(model.graph.input, args, strict=True)
    }
    np.testing.assert_allclose(ort.reference(model).run(feed)[0], CALLS[name](*args), rtol=1e-5)


def test_under_autocast():
    t, _, w = inputs(torch.float32)
    layer = torch.nn.Linear(3, 3)
    with torch.autocast("cpu"):
        out = strew.propagate(layer(t), SOURCE, IDS, weight=w)
    assert out.dtype == torch.bfloat16
    expected = strew.propagate(layer(t), SOURCE, IDS, weight=w)
    ours, exact = (torch.autograd.grad(result.sum(), (t, w)) for result in (out, expected))
    torch.testing.assert_close(ours, exact, rtol=0.05, atol=0.05)


def test_no_gradient_is_dropped_in_silence():
    t, r, w = inputs()
    with pytest.raises(TypeError, match="x must be a tensor"):
        strew.propagate(t.detach().numpy(), SOURCE, IDS, weight=w)
    with pytest.raises(ValueError, match="needs a gradient"):
        strew.prepare(IDS, source=SOURCE, weight=w)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        strew.segment_reduce(torch.autograd.forward_ad.make_dual(r.detach(), r.detach()), IDS, 5)
