"""Every pair of types, through every way into Strew, against NumPy and eager PyTorch."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from helpers import BFLOAT16, DEVICE, DTYPES, assert_same, run

import strew
from strew.arrays.operands import as_array, as_tensor
from strew.ir import dtypes

F = torch.nn.functional
REAL = [dtype for dtype in DTYPES if dtype.kind != "c"]
# Ties of each float type, with values just beside them, and the ends of the integer types.
NUMBERS = [
    *(0, -0.0, 1, -1, 0.5, -0.9, 2.5, 100.7, -100.7, 127, 200, 255, 256, 300, -129, 2049, 2051),
    *(1 + 2.0**-bits + nudge for bits in (8, 11, 24) for nudge in (0, 2**-40, -(2**-40))),
    *(65504, 65519.999999, 65520, 2**-25, 2**-25 + 2**-60, 1e-40, 2**24 + 1, 2**31 - 128, -(2**31)),
    *(2**32 - 256, 2**62, 2**63 + 2**60, 1e39, np.inf, -np.inf, np.nan),
]


def samples(dtype):
    if dtypes.is_integer(dtype):
        whole = [int(n) for n in NUMBERS if abs(n) < 2**64]
        return np.array([dtypes.wrap_integer(n, dtype) for n in whole], dtype)
    with np.errstate(all="ignore"):
        values = np.array(NUMBERS, float).astype(dtype)
    if dtype.kind == "c":
        values.imag = values.real[::-1]
    return values


def defined(source, target):
    """The samples whose conversion C defines. For uint8, PyTorch defines it through int64."""
    values = samples(source)
    if dtypes.kind(source) != "float" or not dtypes.is_integer(target):
        return values
    low, high = (-(2**31), 2**31 - 1) if target == np.uint8 else dtypes.limits(target)
    return values[[np.isfinite(n) and low <= int(n) <= high for n in values.astype(float)]]


def is_same_kind(source, target):
    source, target = (np.dtype("f2") if dtype == BFLOAT16 else dtype for dtype in (source, target))
    return np.can_cast(source, target, "same_kind")


def numpy_cast(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_updates_convert_as_in_numpy(source):
    values = samples(source)
    ids = np.arange(len(values))
    for target in DTYPES:
        for convert in (np.asarray, as_tensor):
            selection = strew.at(convert(np.zeros(len(values), target)))[ids]
            if is_same_kind(source, target):
                assert_same(as_array(selection.set(convert(values))), numpy_cast(values, target))
            else:
                with pytest.raises(TypeError, match=f"must be {target}"):
                    selection.set(convert(values))


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_triton_converts_as_numpy_does(source, monkeypatch, fresh_plans):
    monkeypatch.setenv("STREW_BACKEND", "triton")
    values = samples(source)
    for target in (target for target in DTYPES if is_same_kind(source, target)):
        data, updates = (as_tensor(a).to(DEVICE) for a in (np.zeros(len(values), target), values))
        assert_same(as_array(strew.at(data)[:].set(updates).cpu()), numpy_cast(values, target))


@pytest.mark.parametrize("source", REAL, ids=str)
def test_a_session_casts_as_numpy_does(source):
    feed, nodes, expected = {}, [], []
    for k, target in enumerate(REAL):
        values = defined(source, target)
        feed |= {f"u{k}": values, f"x{k}": np.zeros(len(values), target)}
        feed[f"i{k}"] = np.arange(len(values))
        code = onnx.helper.np_dtype_to_tensor_dtype(target)
        nodes.append(f"c{k} = Cast<to={code}>(u{k})  y{k} = ScatterElements(x{k}, i{k}, c{k})")
        expected.append(numpy_cast(values.astype("f") if source == BFLOAT16 else values, target))
    found = run(" ".join(nodes), feed, outputs=[f"y{k}" for k in range(len(REAL))])
    for got, wanted in zip(found, expected, strict=True):
        assert_same(got, wanted)


def assert_compiles_like_eager(function, *args):
    torch.compiler.reset()
    found = torch.compile(function, backend="strew", fullgraph=True, dynamic=False)(*args)
    torch.testing.assert_close(found, function(*args), rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_compiled_writes_convert_as_in_eager(source):
    def convert(pairs):
        results = []
        for data, values in pairs:
            written, ids = data.clone(), torch.arange(len(values))
            written[1:] = values
            results += [written, values.gather(0, ids).to(data.dtype)]
        return results

    known = [dtype for dtype in DTYPES if dtype.kind != "u" or dtype.itemsize == 1]
    values = [as_tensor(defined(source if source in known else np.dtype("i8"), t)) for t in known]
    blanks = [as_tensor(np.zeros(len(v) + 1, t)) for v, t in zip(values, known, strict=True)]
    assert_compiles_like_eager(convert, list(zip(blanks, values, strict=True)))


BINARY = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: b - a,
    "mul": lambda a, b: a * b,
    "reversed mul": lambda a, b: b * a,
    "div": lambda a, b: a / b,
    "less": lambda a, b: a < b,
    "clamp": lambda a, b: a.clamp(min=b),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "leaky": lambda a, b: F.leaky_relu(a, 0.1),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_operands_of_other_types_round_as_in_eager(dtype):
    def compute(x, ids, others):
        return {(n, k): f(x[ids], b) for n, f in BINARY.items() for k, b in enumerate(others)}

    torch.manual_seed(0)
    x = torch.cat([torch.randn(60), torch.tensor([0.1, -0.1, 2048, 2049])]).to(dtype)
    ids = torch.arange(len(x))
    scalars = [0.1, 2049, torch.tensor(0.1, dtype=torch.float64), torch.tensor([2049])]
    assert_compiles_like_eager(compute, x, ids, [*scalars, ids + 2020, x.double() + 1e-9])


def put(x, ids, values):
    x[ids] = values


X, IDS = torch.ones(4, 3), torch.tensor([2, 0])
REFUSED = {
    "overflowing fill": (lambda x, i: x[i].masked_fill(x[i] > 0, -1e9), X.half(), IDS),
    "overflowing clamp": (lambda x, i: x[i].clamp(max=1e9), X.half(), IDS),
    "overflowing full": (lambda x, i: x[i] + torch.full((2, 3), 1e9, dtype=x.dtype), X.half(), IDS),
    "overflowing byte": (lambda x, i: x.index_fill(0, i, 300), X.byte(), IDS),
    "overflowing scatter": (lambda x, i: x.scatter(0, i[:, None], 300), X.char(), IDS),
    "put in place": (put, X.clone(), IDS, X[:2].double()),
    "put": (lambda x, i, v: x.index_put((i,), v), X, IDS, X[:2].long()),
    "add": (lambda x, i, v: x.index_add(0, i, v), X, IDS, X[:2].half()),
    "add in place": (lambda x, i, v: x.index_add_(0, i, v), X.clone(), IDS, X[:1]),
    "copy": (lambda x, i, v: x.index_copy(0, i, v), X, IDS.int(), X[:2]),
    "short index": (lambda x, i: x.index_select(0, i), X, IDS.short()),
    "take": (lambda x, i: x.take(i), X, IDS.int()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused(name):
    function, *args = REFUSED[name]
    torch.compiler.reset()
    for call in (function, torch.compile(function, backend="strew")):
        with pytest.raises((RuntimeError, IndexError, strew.StrewError)):
            call(*args)


NEGATIVE = {
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index": lambda x, i: x[i],
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_add_": lambda x, i: x.index_add_(0, i, x[:2] * 2),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_copy_": lambda x, i: x.index_copy_(0, i, x[:2] * 2),
    "index_fill": lambda x, i: x.index_fill(0, i, 9),
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "amax"),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select beside index": lambda x, i: x[i] + x.index_select(0, i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :1, :2], i[None, None], 2),
    "put": lambda x, i: x.put(i, x[0, :2]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 9.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x[:2, :1]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x[:2, :1], "mean"),
    "take": lambda x, i: x.take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 0),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", NEGATIVE)
def test_a_negative_index_wraps_only_where_it_does_in_eager(name):
    def outcome(call, trains, index):
        x = torch.arange(12.0).view(4, 3).requires_grad_(trains and not name.endswith("_"))
        try:
            return call(x, torch.tensor([0, index])).tolist()
        except (RuntimeError, IndexError):
            return "refused"

    torch.compiler.reset()
    compiled = torch.compile(NEGATIVE[name], backend="strew", fullgraph=True)
    for case in itertools.product([False, True], [1, -1]):
        assert outcome(compiled, *case) == outcome(NEGATIVE[name], *case)
    assert outcome(compiled, False, 1) != "refused"
