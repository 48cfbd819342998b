"""Simplification and proofs, against plain Python integers at every point of a small domain."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strew.ir import algebra, bounds, host, interpreter, movement, printer
from strew.ir.dtypes import FLOAT32, INT64, INT64_MAX
from strew.ir.expr import ONE, ZERO, Buffer, Op, const, load, variables

N, M = Buffer("x", FLOAT32, [None, None]).shape
i, j = variables([N, M])

LEAVES = {"N": N, "M": M, "i": i, "j": j}
OPERATIONS = {
    "add": (algebra.add, operator.add),
    "sub": (algebra.sub, operator.sub),
    "mul": (algebra.mul, operator.mul),
    "floordiv": (algebra.floordiv, lambda a, b: a // b if b else 0),
    "mod": (algebra.mod, lambda a, b: a % b if b else 0),
    "div": (algebra.div, lambda a, b: int(a / b) if b else 0),
    "min": (algebra.minimum, min),
    "max": (algebra.maximum, max),
    "less": (lambda a, b: algebra.cast(algebra.less(a, b), INT64), lambda a, b: int(a < b)),
    "at_most": (
        lambda a, b: algebra.cast(algebra.less_equal(a, b), INT64),
        lambda a, b: int(a <= b),
    ),
    "or_else": (lambda a, b: algebra.where(algebra.equal(a, ZERO), b, a), lambda a, b: a or b),
}
trees = st.recursive(
    st.sampled_from(list(LEAVES)) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=9,
)


def fold(tree, leaf, side):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][side](*(fold(part, leaf, side) for part in tree[1:]))
    return leaf(tree)


def expression(tree):
    return fold(tree, lambda leaf: LEAVES.get(leaf) or const(leaf), 0)


@settings(max_examples=settings().max_examples * 8)
@given(trees)
def test_simplifying_keeps_the_value(tree):
    expr = expression(tree)
    low, high = bounds.interval(expr)
    used = {name for name in "ij" if repr(name) in repr(tree)}
    for n, m in itertools.product(range(5), repeat=2):
        domain = tuple(LEAVES[name] for name in sorted(used))
        actual = interpreter.tabulate(expr, domain, {N: n, M: m})
        for point in np.ndindex(actual.shape):
            values = {"N": n, "M": m, **dict(zip(sorted(used), point, strict=True))}
            expected = fold(tree, lambda leaf, values=values: values.get(leaf, leaf), 1)
            assert actual[point] == expected, (printer.show(expr), values)
            assert low <= expected <= high
            if not used:
                assert host.evaluator([expr])({N: n, M: m}) == (expected,)


BOUNDS = st.integers(-7, 7) | st.sampled_from([INT64_MAX, -INT64_MAX])


@given(BOUNDS, BOUNDS, st.integers(1, 4))
def test_a_slice_is_proved_in_range_and_has_pythons_elements(start, stop, step):
    span = movement.slice_span(N, const(start), const(stop), const(step))
    (var,) = variables([span.count])
    index = algebra.add(span.start, algebra.mul(span.step, var))
    assert span.count is ZERO or not algebra.checked(index, N).has(Op.CHECKED)
    for n in range(9):
        assert (
            interpreter.tabulate(index, (var,), {N: n}).tolist() == list(range(n))[start:stop:step]
        )


def test_nothing_is_assumed_of_a_dimension():
    assert algebra.minimum(ONE, N) is not ONE
    assert algebra.equal(N, M).op is not Op.CONST
    assert algebra.floordiv(algebra.mul(N, M), N) is not M
    assert algebra.checked(ZERO, N).op is Op.CHECKED
    assert algebra.checked(j, N).op is Op.CHECKED


def test_loaded_values_may_overflow():
    value = load(Buffer("ids", INT64, [N]), [i])
    assert algebra.less(value, algebra.add(value, ONE)).op is not Op.CONST
    assert algebra.mod(algebra.mul(value, const(3)), const(3)).op is not Op.CONST


@pytest.mark.parametrize("shape", [(N, M), (N, const(4), M), (const(2), N, const(3), M)])
def test_flattening_undoes_unflattening(shape):
    (position,) = variables([algebra.product(*shape)])
    assert algebra.flatten(algebra.unflatten(position, shape), shape) is position
    assert algebra.unflatten(algebra.flatten(variables(shape), shape), shape) == variables(shape)
