"""What each elementwise operation means, in NumPy."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from strew.ir import dtypes
from strew.ir.dtypes import Array, DType
from strew.ir.expr import Op


def _divide(left: Array, right: Array) -> Any:
    if not dtypes.is_integer(left.dtype):
        return left / right
    return (left - np.fmod(left, right)) // right


def _broadcast(*extents: Array) -> Any:
    return functools.reduce(lambda left, right: np.where(left == 1, right, left), extents)


# On bool, ADD and MAX are "or", and MUL and MIN are "and". An integer divided by zero is zero.
FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.BITS: lambda value: value.view(dtypes.UINT32),
    Op.FLOAT: lambda value: value.view(dtypes.FLOAT32),
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.FLOORDIV: np.floor_divide,
    Op.MOD: np.remainder,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NOT: np.logical_not,
    Op.WHERE: np.where,
    Op.BROADCAST: _broadcast,
}


def compute(op: Op, operands: list[Any], dtype: DType) -> Array:
    arrays = [np.asarray(operand) for operand in operands]
    with np.errstate(all="ignore"):
        if op is Op.CAST:
            return arrays[0].astype(dtype)
        return np.asarray(FUNCTIONS[op](*arrays)).astype(dtype, copy=False)
