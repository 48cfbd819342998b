"""Where, for masks that change from one element to the next.

ONNX Runtime's Where branches on each element, and takes five times as long if it cannot predict
the mask. Looking each element up in the two sides, stacked, takes the same time for any mask.
"""

from onnx_ir import Value

from strew.backends.onnx.expressions import Emitter
from strew.ir import algebra, dtypes
from strew.ir.expr import FALSE, ONE, Expr, Shape, const, variable
from strew.ir.polynomial import product, total

_MIN_ELEMENTS = 1 << 15
_SAMPLE = 1024
_MIN_CHANGES = _SAMPLE // 8


def by_element(emit: Emitter, mask: Expr, then: Expr, otherwise: Expr, domain: Shape) -> Value:
    build, size = emit.build, product(*(var.extent for var in domain))
    is_large = algebra.less(const(_MIN_ELEMENTS), size)

    def plain() -> list[Value]:
        return [emit.tensor(algebra.where(mask, then, otherwise), domain)]

    def looked_up() -> list[Value]:
        stacked = (variable(-3, ONE), *domain)
        sides = build.concat([emit.tensor(side, stacked) for side in (otherwise, then)])
        picks = emit.tensor(algebra.cast(mask, dtypes.INT32), stacked)
        return [build.squeeze(build("GatherElements", sides, picks), 0)]

    if is_large is FALSE:
        return plain()[0]
    flat = build.reshape(emit.tensor(mask, domain), [-1])
    middle = algebra.floordiv(size, const(2))
    start, stop = (emit.number(total(middle, const(k))) for k in (0, _SAMPLE))
    sample = build.slice(flat, start, stop)
    changes = build("Xor", build.slice(sample, [1]), build.slice(sample, [0], [-1]))
    count = build("ReduceSum", build.cast(changes, dtypes.BOOL, dtypes.INT64), keepdims=0)
    return build.branch(build("Greater", count, _MIN_CHANGES), looked_up, plain)[0]
