"""What a call updates, and a later call reads, is an input and an output of the file."""

import copy
import dataclasses
import types

import onnx
import pytest
import torch
from exports import exported, run
from torch import nn
from torch.nn import functional

import strew
from strew.runtime import ort
from strew.torch import holdings

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The tensor attribute")


class Holder(nn.Module):
    """Holds a tensor in every way, and leaves to `step` what to do with them."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.history = nn.Buffer(torch.ones(3))
        self.unsaved = nn.Buffer(torch.ones(3), persistent=False)
        self.weight = nn.Parameter(torch.ones(3))
        self.inner = nn.Module()
        self.inner.history = nn.Buffer(torch.ones(3))
        self.plain, self.pair = torch.ones(3), (torch.zeros(3),) * 2
        self.cache = types.SimpleNamespace(rows=[torch.ones(3)])
        self.count, self.last = 0, None
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def names(values):
    return [value.name for value in values]


def assert_follows(module, calls, state, given=None, **options):
    """The file has just this state, and gives eager's results call after call."""
    eager, before = copy.deepcopy(module), holdings.leaves(module)
    program = strew.torch.export(given or module, calls[0], verbose=False, **options)
    after, fresh = holdings.leaves(module), holdings.tensors(eager)
    assert after.keys() == before.keys() and all(after[name] is before[name] for name in before)
    torch.testing.assert_close(holdings.tensors(module), fresh, rtol=0, atol=0)
    onnx.checker.check_model(program.model_proto, full_check=True)
    held = names(program.model.graph.inputs)[len(calls[0]) :]
    assert sorted(held) == sorted(state)
    assert names(program.model.graph.outputs)[1:] == [f"{name}_next" for name in held]
    carried = [fresh[name].detach().clone() for name in held]
    for args in calls:
        result, *carried = program(*args, *carried)
        with torch.no_grad():
            torch.testing.assert_close(result, eager(*args))
        torch.testing.assert_close(carried, [holdings.tensors(eager)[name] for name in held])
    return program


def vectors():
    return [(torch.tensor([1.0, 2, 3]) * scale,) for scale in (1, -2, 5)]


def test_writes_into_buffers_and_parameters():
    def step(self, x):
        with torch.no_grad():
            self.weight += x
        self.history[1:] += x[:2]
        self.inner.history.add_(self.unsaved)  # which reaches the result only a call later
        self.unsaved.mul_(x)
        return self.weight * self.history + self.inner.history

    assert_follows(Holder(step), vectors(), ["weight", "history", "unsaved", "inner.history"])


def test_assignments_and_tensors_that_are_no_buffers():
    def step(self, x):
        old = self.history
        self.history, self.inner.history = self.inner.history + x, self.history
        self.pair = self.pair[1] - x, self.pair[0] + 2 * x
        self.cache.rows[0].add_(x)
        self.plain = x
        return old + self.pair[0] + self.cache.rows[0]

    state = ["history", "inner.history", "pair.0", "pair.1", "cache.rows.0"]
    assert_follows(Holder(step), vectors(), state)


def test_a_write_into_a_plain_attribute():
    assert_follows(Holder(lambda self, x: self.plain.add_(x)), vectors(), ["plain"])


def test_updates_through_data():
    def step(self, x):
        old = self.history.data
        self.history.data = self.history + x
        self.weight.data.mul_(2)
        return (old - 2 * self.history) * self.weight

    assert_follows(Holder(step), vectors(), ["history", "weight"])


def test_a_buffer_with_two_names_is_one_state():
    module = Holder(lambda self, x: self.history.add_(x) * self.inner.history)
    module.inner.history = module.history
    assert_follows(module, vectors(), ["history"])


@pytest.mark.parametrize("optimize", [True, False])
def test_what_no_later_call_reads_is_no_state(optimize):
    def step(self, x):
        self.history[:] = x
        self.unsaved.zero_().add_(x)
        self.inner.history += 1
        self.plain = x.repeat(2)
        self.count, self.last = self.count + 1, x
        return self.history * self.unsaved

    assert_follows(Holder(step), vectors(), [], optimize=optimize)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)
        self.keys, self.values = (nn.Buffer(torch.zeros(2, 8, 4), persistent=False) for _ in "kv")

    def forward(self, x, positions):
        query, key, value = self.project(x).chunk(3, -1)
        self.keys.index_copy_(1, positions, key)
        self.values[:, positions] = value
        mask = torch.arange(8) <= positions[:, None]
        return (query @ self.keys.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ self.values


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "no-scatter"])
def test_a_static_key_value_cache(target):
    calls = [(torch.randn(2, b - a, 4), torch.arange(a, b)) for a, b in [(0, 3), (3, 4), (4, 6)]]
    shapes = {1: "tokens"}, {0: torch.export.Dim.DYNAMIC}
    program = assert_follows(
        Attention().eval(), calls, ["keys", "values"], dynamic_shapes=shapes, target=target
    )
    assert program.model.graph.inputs[0].shape[1] == "tokens"


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.tail = nn.Parameter(torch.randn(2, 2, 3)), nn.Buffer(torch.zeros(1, 2, 2))

    def forward(self, x):
        padded = torch.cat([self.tail, x], -1)
        self.tail.copy_(padded[..., -2:])
        return functional.conv1d(padded, self.weight)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_streaming_convolution(is_traced):
    module = nn.Sequential(Streaming(), Streaming()).eval()
    calls = [(torch.randn(1, 2, 5),) for _ in range(3)]
    given = torch.export.export(module, calls[0]) if is_traced else None
    assert_follows(module, calls, ["0.tail", "1.tail"], given, opset_version=17)


def test_the_users_names_come_first(tmp_path):
    module = Holder(lambda self, x: self.history.add_(x) * self.weight)
    options = {"input_names": ["history"], "output_names": ["history__next"], "verbose": False}
    program = strew.torch.export(module, vectors()[0], tmp_path / "m.onnx", **options)
    assert ort.reference(tmp_path / "m.onnx").output_names == ["history__next", "history__next_"]
    assert names(program.model.graph.inputs) == ["history", "history_"]
    program.save(tmp_path / "m.onnx", include_initializers=False, keep_initializers_as_inputs=True)
    assert names(onnx.load(tmp_path / "m.onnx").graph.input) == ["history", "history_", "weight"]


def test_an_updated_argument_is_an_output():
    def update(cache, returned, ids):
        cache[ids] = 7
        return returned.add_(1), cache.sum()

    args = torch.zeros(4), torch.zeros(2), torch.tensor([1, 3])
    program = exported(update, args, input_names=["cache"])
    assert names(program.model.graph.outputs)[2:] == ["cache_next"] and not args[0].any()
    assert run(program, args)[2].tolist() == [0, 7, 0, 7]


def grow(self, x):
    self.history = torch.cat([self.history, x])
    return self.history


def count(self, x):
    self.count += 1
    return x * self.count


def remember(self, x):
    before, self.last = x if self.last is None else self.last, x
    return x - before


@pytest.mark.parametrize(
    ("step", "name"), [(grow, "history"), (count, "count"), (remember, "last")]
)
def test_state_that_a_file_cannot_carry_is_refused(step, name):
    with pytest.raises(strew.StrewError, match=f"'{name}'"):
        strew.torch.export(Holder(step), vectors()[0], verbose=False)


@pytest.mark.parametrize("overlaps", [False, True])
def test_views_of_one_tensor_are_state_unless_they_overlap(overlaps):
    module, base = Holder(lambda self, x: self.history.add_(x) + self.plain), torch.ones(6)
    module.history, module.plain = base[::2], base[:3] if overlaps else base[1::2]
    if overlaps:
        with pytest.raises(strew.ModelError, match=r"'history'.*same memory as 'plain'"):
            strew.torch.export(module, vectors()[0], verbose=False, verify=False)
    else:
        assert_follows(module, vectors(), ["history"])


def test_a_wrong_new_state_is_a_mismatch():
    def step(self, x):
        result = self.history * x
        self.history.neg_()
        return result

    wrong = {torch.ops.aten.neg.default: lambda self: self + 1}
    with pytest.raises(strew.MismatchError, match="history_next"):
        strew.torch.export(
            Holder(step), vectors()[0], custom_translation_table=wrong, verbose=False
        )


def test_a_call_that_returns_nothing_keeps_its_updates_even_in_inference_mode():
    def step(self, x):
        self.plain += x

    with torch.inference_mode():
        program = strew.torch.export(Holder(step), vectors()[0], verbose=False)
    assert program(torch.ones(3), torch.ones(3))[0].tolist() == [2, 2, 2]


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor


@pytest.mark.parametrize("in_place", [False, True])
def test_state_in_slots(in_place):
    def step(module, x):
        result = x + module.cache.total
        module.cache.total = module.cache.total.add_(x) if in_place else result * 2
        return result

    module = Holder(step)
    module.cache = Slotted(torch.ones(3))
    assert_follows(module, [(torch.ones(3),)] * 3, ["cache.total"])


def test_a_counter_that_two_calls_do_not_show_is_named():
    def step(module, x):
        module.count += 1
        return x * (2 if module.count > 2 else 1)

    with pytest.warns(UserWarning, match="a call changes 'count'"):
        strew.torch.export(Holder(step), (torch.ones(3),), verbose=False)
