"""Minima and maxima that keep a NaN, which ONNX Runtime's scatters drop."""

import functools
from dataclasses import replace

from onnx_ir import Value

from strew.backends.onnx import rows
from strew.backends.onnx.builder import Builder
from strew.backends.onnx.expressions import Emitter
from strew.ir import algebra, dtypes, facts
from strew.ir.expr import Expr, Op, const, variables
from strew.ir.reductions import SUM
from strew.ir.statements import Scatter


def can_drop(scatter: Scatter) -> bool:
    return scatter.reduce.combine in (Op.MIN, Op.MAX) and dtypes.kind(scatter.out.dtype) == "float"


def suspect(build: Builder, tensors: list[Value]) -> Value:
    """True if there is a NaN, and perhaps if there are infinities. A sum is the fastest test."""
    sums = (build("ReduceSum", tensor, keepdims=0) for tensor in tensors)
    return functools.reduce(functools.partial(build, "Or"), (build("IsNaN", s) for s in sums))


def base_if_unknown(emit: Emitter, scatter: Scatter) -> list[Value]:
    base = scatter.base
    is_number = base.op is Op.CONST and base.scalar == base.scalar
    return [] if is_number else [emit.tensor(base, variables(scatter.out.shape))]


def as_elements(emit: Emitter, scatter: Scatter) -> Value:
    """ScatterElements. If there is a NaN, a second one finds the places that it reaches."""
    dtype, shape = scatter.out.dtype, scatter.out.shape

    def only_nan(value: Expr) -> Expr:
        return algebra.where(algebra.equal(value, value), const(0, dtype), value)

    def with_nans() -> list[Value]:
        sums = replace(
            scatter, base=only_nan(scatter.base), value=only_nan(scatter.value), reduce=SUM
        )
        flag, plain = (
            facts.element(emit.named(rows.as_elements(emit, part), dtype, shape))
            for part in (sums, scatter)
        )
        return [
            emit.tensor(algebra.where(algebra.equal(flag, flag), plain, flag), variables(shape))
        ]

    seen = [emit.tensor(scatter.value, scatter.domain), *base_if_unknown(emit, scatter)]
    return emit.build.branch(
        suspect(emit.build, seen),
        with_nans,
        lambda: [rows.as_elements(emit, scatter)],
        avoids="lost_nan",
    )[0]
