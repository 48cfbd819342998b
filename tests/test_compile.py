"""The torch.compile back end against eager PyTorch."""

import pytest
import torch

from strew.torch import compiling, nodes

F = torch.nn.functional
NETWORKS = ["GCN", "GraphSAGE", "GIN", "GAT", "EdgeCNN"]


def network(name):
    from geometric import nn  # late: it replaces torch.index_select, which others sample

    return getattr(nn, name)(8, 16, 2, 4, **({"heads": 2} if name == "GAT" else {}))


@pytest.fixture
def left_to_pytorch(monkeypatch):
    """The names of the operators in the graphs that ran."""
    torch.compiler.reset()
    names, fused = [], compiling.fused

    def noting(module, recycles):
        module = fused(module, recycles)
        names.extend(map(nodes.name_of, module.graph.nodes))
        return module

    monkeypatch.setattr(compiling, "fused", noting)
    return names


def assert_all_indexing_is_ours(names):
    words = ("index", "scatter", "gather")
    assert names and not [name for name in names if any(word in name for word in words)]


def assert_like_eager(function, compiled, args, weights):
    results = []
    for call in (function, compiled):
        torch.manual_seed(0)
        out = call(*args)
        results.append([out, torch.autograd.grad(out.sin().sum(), weights, materialize_grads=True)])
    torch.testing.assert_close(*results)
    assert results[0][0].stride() == results[1][0].stride() or 1 in results[0][0].shape


@pytest.mark.parametrize("name", NETWORKS)
def test_graph_networks(name, left_to_pytorch):
    torch.manual_seed(0)
    module = network(name).double()
    compiled = torch.compile(module, backend="strew", dynamic=True)
    for size, edges in [(30, 100), (2000, 30_000)]:
        x = torch.randn(size, 8, dtype=torch.float64, requires_grad=True)
        args = x, torch.randint(size, (2, edges))
        assert_like_eager(module, compiled, args, [x, *module.parameters()])
    assert_all_indexing_is_ours(left_to_pytorch)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def spread(i, like):
    return i[:, None].expand_as(like)


# Each takes a table, an index into its rows, and a row for each index.
PROGRAMS = {
    "index_add": lambda t, i, r: t.abs().index_add(0, i, r.relu(), alpha=2).sqrt().exp(),
    "transposed": lambda t, i, r: t.T.index_add(1, i, r.T).T.reshape(-1),
    "amax": lambda t, i, r: t.scatter_reduce(0, spread(i, r), r, "amax", include_self=False),
    "mean": lambda t, i, r: t.scatter_reduce(0, spread(i, r), r, "mean"),
    "dot": lambda t, i, r: (t[i] * r).sum(-1).clamp(-1, 1),
    "slices": lambda t, i, r: assigned(t, (slice(1, None, 2), slice(0, 2)), t[0, 1:3] * 2),
    "mask": lambda t, i, r: assigned(t, t > 0, 0.5) + r[i > 0].sum(),
    "blank": lambda t, i, r: t.new_ones(2, *r.shape).cumsum(0) * t[i],
    "dropout": lambda t, i, r: torch.zeros_like(t).index_add(0, i, F.dropout(t[i], 0.5)),
    "two uses": lambda t, i, r: torch.cat([(g := t[i]).tanh(), g - r], 1),
    "pairs": lambda t, i, r: t[i, i % 3].where(i > 2, r[:, -1]) / i.shape[0],
    "reshaped": lambda t, i, r: (
        t.view(-1).index_add(0, i.repeat(t.shape[1]), r.view(-1)).view_as(t)
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, left_to_pytorch):
    torch.manual_seed(0)
    compiled = torch.compile(PROGRAMS[name], backend="strew", fullgraph=True)
    for size, count, width in [(5, 9, 4), (700, 9000, 20)]:  # static, and then dynamic
        t, r = (
            torch.randn(n, width, dtype=torch.float64, requires_grad=True) for n in (size, count)
        )
        assert_like_eager(PROGRAMS[name], compiled, (t, torch.randint(size, (count,)), r), [t, r])
    assert_all_indexing_is_ours(left_to_pytorch)


def test_a_bad_index_raises():
    torch.compiler.reset()
    compiled = torch.compile(PROGRAMS["index_add"], backend="strew")
    with pytest.raises(IndexError, match=r"index 7 .* extent 5"):
        compiled(torch.zeros(5, 2), torch.tensor([1, 7]), torch.ones(2, 2))


def test_training_keeps_no_row_for_each_edge():
    torch.compiler.reset()
    x, edges, sizes = torch.randn(50, 8), torch.randint(50, (2, 3000)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t) or t, lambda t: t):
        torch.compile(network("GAT"), backend="strew", dynamic=True)(x, edges)
    assert max(tensor.numel() for tensor in sizes) < 3000 * 4


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i, k: x[i] * k + k % 5,
        lambda x, i, k: torch.zeros(20 + k, 3).index_add(0, i, x[i] * k),
        lambda x, i, k: assigned(x, slice(k, None), 0) * x[i][:k].sum(),
        lambda x, i, k: (x[i].sigmoid() ** 2 + F.silu(x[i]))[:k] * 2,
        lambda x, i, k: torch.zeros(2).index_add(0, torch.zeros(3).long(), torch.ones(3)),
    ],
)
def test_numbers_that_change_sign(program):
    torch.compiler.reset()
    x, i = torch.randn(5, 3), torch.tensor([0, 1, 1, 2, 0])
    compiled = torch.compile(program, backend="strew", mode="reduce-overhead")
    for k in (2, 3, -4, -2):
        torch.testing.assert_close(compiled(x, i, k), program(x, i, k))


def queue(x, i, kept):
    out = x[i] @ kept.clone().T + (kept[i.repeat(2)] * x[0]).sum()
    with torch.no_grad():
        kept[:2] = x[:2]
    return out


def test_gradients_read_inputs_as_they_were():
    x, i = torch.randn(5, 3, requires_grad=True), torch.tensor([0, 1, 1, 2, 0])
    calls = queue, torch.compile(queue, backend="strew")
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x, i, torch.ones(4, 3)).sum(), x) for f in calls)
    )


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: x.reshape(-1, 2)[i] * 2,
        lambda x, i: x.flatten().repeat(6).cumsum(0).view(-1, 3)[i] * 2,
        lambda x, i: x.flatten().repeat(2).cumsum(0).chunk(3)[2].view(-1, 1)[i] * 2,
    ],
)
def test_sizes_that_are_squares_or_multiples(program):
    torch.compiler.reset()
    compiled = torch.compile(program, backend="strew", dynamic=True)
    for shape in [(4, 4, 2), (5, 7, 2)]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        assert_like_eager(program, compiled, (x, torch.randint(5, (9,))), [x])


def test_two_sizes_from_data_that_pytorch_finds_equal():
    def program(x, counts):
        rows = x.repeat_interleave(counts, 0)
        return torch.zeros_like(x).index_add(0, torch.repeat_interleave(counts), rows)

    torch.compiler.reset()
    x, compiled = (
        torch.randn(4, 3, requires_grad=True),
        torch.compile(program, backend="strew", fullgraph=True),
    )
    assert_like_eager(program, compiled, (x, torch.tensor([1, 2, 0, 3])), [x])
