"""The interpreter against NumPy's own indexing, and against a loop over Python numbers."""

import math
from collections import defaultdict

import numpy as np
from cases import cases
from helpers import assert_same
from hypothesis import assume, given

from strew.ir import dtypes, interpreter


def is_valid(case):
    return all(n or not np.size(k) for n, k in zip(case.data.shape, case.key, strict=False))


@given(cases(scatter=False))
def test_gather_is_numpy_indexing(case):
    assume(is_valid(case) and case.updates.size)
    assert_same(interpreter.run(case.statement, case.env), case.data[case.key])


def reduced(name, values, dtype):
    if name == "replace":
        return values[-1]
    if name in ("min", "max"):
        return math.nan if any(v != v for v in values) else {"min": min, "max": max}[name](values)
    result = math.prod(values) if name == "prod" else sum(values)
    if name == "mean":
        return result // len(values) if dtypes.is_exact(dtype) else result / len(values)
    return dtypes.wrap_integer(result, dtype) if dtypes.is_integer(dtype) else result


@given(cases(scatter=True))
def test_scatter_reduces_each_group(case):
    assume(is_valid(case) and 0 < case.updates.size < 20_000)
    statement, data = case.statement, case.data
    places = np.arange(data.size).reshape(data.shape)[case.key]
    groups = defaultdict(list)
    for place, value in zip(np.ravel(places), case.updates.flat, strict=True):
        groups[place].append(value.item())
    expected = data.copy()
    for place, values in groups.items():
        first = [data.flat[place].item()] * statement.include_self
        expected.flat[place] = reduced(statement.reduce.name, first + values, data.dtype)
    actual = interpreter.run(statement, case.env)
    if statement.reduce.averages and not dtypes.is_exact(data.dtype):
        wide = np.complex128 if data.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol=1e-6)
    else:
        assert_same(actual, expected)
