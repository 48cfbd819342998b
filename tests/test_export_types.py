"""A write into a tensor of another type gives eager's very values in an export."""

import contextlib
import itertools

import pytest
import torch
from exports import assert_exports, exported

import strew

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Casting complex")
NAMES = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64
    float16 bfloat16 float32 float64 complex64 complex128
""".split()
TYPES = [getattr(torch, name) for name in NAMES]
# Each lies just past a tie of a narrower type, and so shows a second rounding.
REALS = [0, 0.5, 100.9, 1 + 2**-8 + 2**-30, 1 + 2**-11 + 2**-30]
INTEGERS = [0, -1, 256, 2049, 2**53 + 2**29 + 1]


def values(dtype, reals=REALS):
    if dtype.is_complex:
        return (torch.tensor(reals, dtype=torch.float64) + 2j).to(dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return torch.tensor(reals if dtype.is_floating_point else INTEGERS, dtype=wide).to(dtype)


def assigned(x, key, value):
    result = x.clone()
    result[key] = value
    return result


def test_a_copy_between_any_two_types():
    def copies(*tensors):
        pairs = itertools.product(tensors, repeat=2)
        slices = zip(tensors, tensors[::-1], strict=True)
        return [x.clone().copy_(y) for x, y in pairs], [
            assigned(x, slice(1, None), y[2]) for x, y in slices
        ]

    tensors = [values(dtype, [0, 0.5, 100.9, 1 + 2**-11 + 2**-20, 1 / 3]) for dtype in TYPES]
    assert_exports(copies, tensors, dynamic=False, optimize=False)


FILLS = {
    "slice": lambda x, ids, value: assigned(x, slice(1, None), value),
    "index_put": lambda x, ids, value: assigned(x, ids, value),
    "index_fill": lambda x, ids, value: x.index_fill(0, ids, value),
    "scatter": lambda x, ids, value: x.scatter(0, ids, value),
    "masked_fill": lambda x, ids, value: x.masked_fill(torch.arange(5) > 1, value),
}


def test_a_python_number_into_any_type():
    ids, tensors, cases = torch.tensor([3, 1]), list(map(values, TYPES)), []
    for fill, (position, x) in itertools.product(FILLS.values(), enumerate(tensors)):
        number = 0.1 + 2j if x.is_complex() else REALS[-1] if x.is_floating_point() else 2.7
        number = {torch.bool: True, torch.int64: INTEGERS[-1]}.get(x.dtype, number)
        with contextlib.suppress(NotImplementedError):  # PyTorch has few kernels for uint16 to 64
            fill(x, ids, number)
            cases.append((fill, position, number))

    def fills(ids, *tensors):
        return [fill(tensors[position], ids, number) for fill, position, number in cases]

    assert len(cases) >= len(FILLS) * (len(TYPES) - 3)
    assert_exports(fills, [ids, *tensors], dynamic=False)


def test_a_number_that_does_not_fit_is_refused():
    args = values(torch.int8), torch.tensor([3, 1])
    with pytest.raises(strew.StrewError, match="overflow"):
        exported(lambda x, ids: FILLS["masked_fill"](x, ids, 300), args, verify=False)
