"""Integer division that is exact in every runtime.

OpenVINO computes Div and Mod in float32, which holds integers only up to 2**24. Its sums and
products are exact, so dividing the remainder once more corrects the quotient.
"""

from onnx_ir import Value

from strew.backends.onnx.builder import Builder, Operand
from strew.ir.dtypes import BOOL, INT64, DType

EXACT_IN_FLOAT32 = 2**24


def remainder(build: Builder, dividend: Value, divisor: Operand, quotient: Value) -> Value:
    return build("Sub", dividend, build("Mul", quotient, divisor))


def floor_divide(
    build: Builder,
    dividend: Value,
    divisor: Operand,
    dtype: DType = INT64,
    is_positive: bool = True,
) -> Value:
    """For a signed type, and a divisor that is not zero. `is_positive` is about the divisor."""
    rough = build("Div", dividend, divisor)
    missing = build("Div", remainder(build, dividend, divisor, rough), divisor)
    near, zero = build("Add", rough, missing), build.constant(0, dtype)
    rest = remainder(build, dividend, divisor, near)
    is_over = build("Less", rest, zero)
    if not is_positive:
        has_other_sign = build("Xor", is_over, build("Less", divisor, zero))
        is_over = build("And", has_other_sign, build("Not", build("Equal", rest, zero)))
    return build("Sub", near, build.cast(is_over, BOOL, dtype))
