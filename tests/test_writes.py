"""Random programs of views, reads and in-place writes under torch.compile, against eager."""

import random

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

from strew.torch import compiling, mutation

# Each statement names a new tensor from the earlier ones, `a` and `b`. `i` holds distinct rows.
VIEWS = [
    "{a}.T",
    "{a}[1:]",
    "{a}[:, ::2]",
    "{a}[:2]",
    "{a}.chunk(2)[-1]",
    "{a}.split(2, 1)[0]",
    "{a}.unbind(0)[1][None]",
    "{a}.view_as({a})",
    "{a}.detach()",
    "{a}.diagonal()[:, None]",
]
READS = [
    "{a}[i]",
    "{a}.index_select(0, i) * 2",
    "{a}[:, i] + 1",
    "{a}.clone()",
    "{a} * {b}",
    "{a} - {b}.flip(0)",
    "{a}.cumsum(0)",
    "{a}.index_add(0, i, {b}[i])",
    "{a}.gather(0, i[:, None].expand(-1, {a}.shape[1]))",
    "torch.cat([{a}[i], {b}[i]])",
    "{a}[{a} > 3].sum() + {a}",
]
WRITES = [
    "{a}[i] = 0",
    "{a}[i] = {b}[i] + 1",
    "{a}[i] += {b}[i]",
    "{a}[:, i] = {b}[:, i] * 2",
    "{a}[1:3] = {b}[:2] - 1",
    "{a}[0] = {b}[1] * 3",
    "{a}[{a} > 5] = -1",
    "{a}.index_add_(0, i, {b}[i])",
    "{a}.index_copy_(0, i, {b}[i.flip(0)])",
    "{a}.index_put_((i,), {b}[i], accumulate=True)",
    "{a}.scatter_(0, i[:, None], 7.0)",
    "{a}.scatter_add_(1, i[None], {b}[:1] + 1)",
    "{a}.copy_({b}.clone())",
    "{a}.mul_(2)",
]


def arguments():
    x, y = (torch.arange(16.0).view(4, 4) * k % 11 for k in (1, 3))
    return x, y, torch.tensor([1, 0])


def function_of(lines, results):
    scope = {"torch": torch}
    text = "\n    ".join(["def program(x, y, i):", *lines, f"return [{', '.join(results)}]"])
    exec(text, scope)
    return scope["program"], text


def random_program(seed):
    """Statements that eager PyTorch refuses are left out."""
    rng, names, lines = random.Random(seed), ["x", "y"], []
    for _ in range(rng.randint(3, 8)):
        kind = rng.choice([VIEWS, READS, READS, WRITES, WRITES])
        a = rng.choice(names[:2] if rng.random() < 0.5 else names)
        line = rng.choice(kind).format(a=a, b=rng.choice(names))
        new = [] if kind is WRITES else [f"t{len(names)}"]
        line = " = ".join([*new, line])
        try:
            function_of([*lines, line], [])[0](*arguments())
        except (RuntimeError, IndexError):
            continue
        lines.append(line)
        names += new
    return function_of(lines, [name for name in names if rng.random() < 0.6])


def outcome(function):
    """The results and the inputs. A second call shows a result that shares memory by mistake."""
    args = arguments()
    return function(*args), function(*args), args


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(0, 2**32))
def test_reads_and_writes_keep_their_order(seed):
    program, text = random_program(seed)
    note(text)
    torch.compiler.reset()
    found = outcome(torch.compile(program, backend="strew", dynamic=seed % 8 == 0))
    torch.testing.assert_close(found, outcome(program), rtol=0, atol=0)


@pytest.fixture
def writes(monkeypatch):
    """The nodes that write to an input, in the graphs that were compiled."""
    found, fused = [], compiling.fused

    def noting(module, recycles):
        found.extend(filter(mutation.writes_in_place, module.graph.nodes))
        return fused(module, recycles)

    monkeypatch.setattr(compiling, "fused", noting)
    torch.compiler.reset()
    return found


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        (["t = x[i]", "x[i] = torch.zeros_like(t)"], 1),
        (["a, b = x.chunk(2)", "t = a * b", "x[i] = a + b"], 1),
        (["x[:, i] = y[:, :2]", "t = x.sum(0)"], 1),
        (["x[:, 1:3] = y[:, :2]", "t = x.sum(0)"], 1),
        (["t = x.index_add_(1, i, y[:, :2] * x[:, i]) + 1"], 1),
        (["t = x * 2 + x.index_copy_(1, i, y[:, :2])"], 1),
        (["t = x[i] + y[i]", "x[i] = y[i]", "y[i] = t"], 2),
        (["t = x[i]", "x[i] = 0"], 1),
        (["t = x[i]", "x.scatter_reduce_(0, i[:, None], y, 'amax', include_self=False)"], 1),
        (["t = x.clone()", "x[i] = y[i]", "y.copy_(t)"], 1),
    ],
)
def test_a_cache_is_written_in_place(lines, count, writes):
    program, _ = function_of(lines, ["t"])
    found = outcome(torch.compile(program, backend="strew", fullgraph=True))
    torch.testing.assert_close(found, outcome(program), rtol=0, atol=0)
    assert len(writes) == count


def test_two_halves_of_one_cache_are_written_in_place(writes):
    program, _ = function_of(["x[i] = y[i] + 1", "y[i] = x[i] * 2"], [])
    ours, theirs = torch.arange(32.0).view(2, 4, 4).repeat(2, 1, 1, 1)
    torch.compile(program, backend="strew")(*ours, torch.tensor([3, 1]))
    program(*theirs, torch.tensor([3, 1]))
    assert len(writes) == 2 and torch.equal(ours, theirs)


def test_a_bad_index_before_a_write_stops_the_write(writes):
    program, _ = function_of(["t = y[i + 9]", "x[i] = 0"], ["t"])
    args = arguments()
    with pytest.raises(IndexError):
        torch.compile(program, backend="strew")(*args)
    assert writes and torch.equal(args[0], arguments()[0])
