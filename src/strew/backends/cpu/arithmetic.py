"""The IR's elementwise operations as LLVM instructions, on scalars or on vectors.

16-bit floats, complex numbers and narrow formats are held as integers of their width, so that
moving one never changes a bit. No operation is fused or reordered: every processor rounds alike.
"""

import math
import struct

from strew.backends.cpu import jit
from strew.backends.cpu.assembler import Assembler
from strew.ir import dtypes
from strew.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT32, DType
from strew.ir.expr import Expr, Op

_FLOAT = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv"}
_FLOAT_COMPARISONS = {Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq"}
_INTEGER = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.EQ: "icmp eq"}
_LOGICAL = {Op.ADD: "or", Op.MAX: "or", Op.MUL: "and", Op.MIN: "and", Op.EQ: "icmp eq"}


def element_type(dtype: DType, in_memory: bool = False) -> str:
    if dtype == BOOL and not in_memory:
        return "i1"
    return (
        "float" if dtype == FLOAT32 else "double" if dtype == FLOAT64 else f"i{8 * dtype.itemsize}"
    )


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(constant: Expr) -> str:
    if constant.dtype in (FLOAT32, FLOAT64):
        bits = int.from_bytes(constant.payload, "little")
        return f"bitcast (i{8 * constant.dtype.itemsize} {bits} to {element_type(constant.dtype)})"
    if isinstance(constant.payload, bytes):
        return str(int.from_bytes(constant.payload, "little", signed=True))
    return str(int(constant.scalar))


def shuffle(code: Assembler, element: str, value: str, lanes: int, picks: list[int]) -> str:
    """Lane `k` of the result is lane `picks[k]` of the value."""
    if picks == list(range(lanes)):
        return value
    if lanes == 1:
        value = code(f"insertelement <1 x {element}> poison, {element} {value}, i32 0")
    source = f"<{lanes} x {element}>"
    if len(picks) == 1:
        return code(f"extractelement {source} {value}, i32 {picks[0]}")
    mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    return code(f"shufflevector {source} {value}, {source} poison, {mask}")


class Arithmetic:
    """Operations on values that all have `lanes` lanes."""

    def __init__(self, code: Assembler, lanes: int) -> None:
        self._code, self._lanes = code, lanes

    def type(self, dtype: DType) -> str:
        return vector_type(element_type(dtype), self._lanes)

    def number(self, value: float, dtype: DType) -> str:
        text = str(value)
        if dtype in (FLOAT32, FLOAT64):  # LLVM spells both as the bits of a double
            text = f"0x{struct.pack('>d', dtype.type(value)).hex()}"
        return text if self._lanes == 1 else f"splat ({element_type(dtype)} {text})"

    def binary(self, instruction: str, dtype: DType, left: str, right: str | float) -> str:
        right = right if isinstance(right, str) else self.number(right, dtype)
        return self._code(f"{instruction} {self.type(dtype)} {left}, {right}")

    def select(self, condition: str, dtype: DType, then: str | float, other: str | float) -> str:
        then, other = (v if isinstance(v, str) else self.number(v, dtype) for v in (then, other))
        type_ = self.type(dtype)
        return self._code(f"select {self.type(BOOL)} {condition}, {type_} {then}, {type_} {other}")

    def apply(self, op: Op, dtype: DType, *args: str) -> str:
        """`dtype` is the operands' type."""
        kind = dtypes.kind(dtype)
        if dtypes.is_half(dtype):
            result = self._float(op, FLOAT32, *(self._widen(arg, dtype) for arg in args))
            return result if op in _FLOAT_COMPARISONS else self._narrow(result, dtype)
        if kind == "float":
            return self._float(op, dtype, *args)
        if kind == "complex":
            return self._complex(op, dtype, *args)
        if op is Op.FLOAT:
            return self._as_float(args[0])
        if op is Op.NOT:
            return self.binary("xor", BOOL, args[0], 1)
        if kind == "bool":
            return self.binary(_LOGICAL[op], dtype, *args)
        return self._integer(op, dtype, *args)

    def cast(self, value: str, source: DType, target: DType) -> str:
        if source == target:
            return value
        if dtypes.is_half(source):
            return self.cast(self._widen(value, source), FLOAT32, target)
        if dtypes.is_half(target):
            return self._narrow(self.cast(value, source, FLOAT32), target)
        if dtypes.kind(source) == dtypes.kind(target) == "complex":
            parts = Arithmetic(self._code, 2 * self._lanes)
            old, new = _part_of(source), _part_of(target)
            value = self._code(f"bitcast {self.type(source)} {value} to {parts.type(old)}")
            value = parts.cast(value, old, new)
            return self._code(f"bitcast {parts.type(new)} {value} to {self.type(target)}")
        assert dtypes.kind(source) != "complex", "front ends refuse to drop an imaginary part"
        from_float = dtypes.kind(source) == "float"
        signed = dtypes.kind(source) == "signed"
        if target == BOOL:
            return self.binary("fcmp une" if from_float else "icmp ne", source, value, 0)
        if dtypes.kind(target) == "complex":  # the real part is the low half
            part = _part_of(target)
            real = self._convert("bitcast", self.cast(value, source, part), part, _bits_of(part))
            return self._convert("zext", real, _bits_of(part), target)
        if dtypes.kind(target) == "float":
            widening = "fpext" if target == FLOAT64 else "fptrunc"
            instruction = widening if from_float else "sitofp" if signed else "uitofp"
            return self._convert(instruction, value, source, target)
        if from_float:  # out of range is undefined in LLVM; x86 gives the lowest integer
            lowest = dtypes.limits(target)[0]
            size = self._intrinsic("fabs", source, value)
            fits = self.binary("fcmp olt", source, size, -lowest)
            return self.select(fits, target, self._convert("fptosi", value, source, target), lowest)
        if source != BOOL and source.itemsize >= target.itemsize:
            same = source.itemsize == target.itemsize
            return value if same else self._convert("trunc", value, source, target)
        return self._convert("sext" if signed else "zext", value, source, target)

    def _convert(self, instruction: str, value: str, source: DType, target: DType) -> str:
        return self._code(f"{instruction} {self.type(source)} {value} to {self.type(target)}")

    def _intrinsic(self, name: str, dtype: DType, *args: str) -> str:
        suffix = f"{'f' if dtypes.kind(dtype) == 'float' else 'i'}{8 * dtype.itemsize}"
        suffix = suffix if self._lanes == 1 else f"v{self._lanes}{suffix}"
        type_ = self.type(dtype)
        return self._code.call(type_, f"llvm.{name}.{suffix}", *((type_, arg) for arg in args))

    def _float(self, op: Op, dtype: DType, *args: str) -> str:
        if instruction := _FLOAT.get(op) or _FLOAT_COMPARISONS.get(op):
            return self.binary(instruction, dtype, *args)
        if op in (Op.MIN, Op.MAX):  # a NaN on the left survives the first select
            old, new = args
            beats = self.binary("fcmp olt" if op is Op.MIN else "fcmp ogt", dtype, new, old)
            # Frozen, or LLVM merges the two selects into a branch that cannot be predicted.
            best = self._code(f"freeze {self.type(dtype)} {self.select(beats, dtype, new, old)}")
            return self.select(self.binary("fcmp uno", dtype, new, new), dtype, new, best)
        if op is Op.BITS:
            return self._as_bits(args[0])
        if op is Op.NEG:
            return self._code(f"fneg {self.type(dtype)} {args[0]}")
        if op is Op.EXP and dtype == FLOAT32:
            return self._exp(args[0])
        return self._intrinsic("fabs" if op is Op.ABS else op.name.lower(), dtype, *args)

    def _exp(self, x: str) -> str:
        """2**n * exp(r) with |r| <= ln(2) / 2, good to about one unit in the last place."""

        def real(instruction: str, left: str, right: str | float) -> str:
            return self.binary(instruction, FLOAT32, left, right)

        def whole(instruction: str, left: str, right: str | float) -> str:
            return self.binary(instruction, INT32, left, right)

        x = self.select(real("fcmp ogt", x, 89.0), FLOAT32, 89.0, x)
        x = self.select(real("fcmp olt", x, -104.0), FLOAT32, -104.0, x)
        rounder = 1.5 * 2**23  # adding it rounds to a whole number, left in the low bits
        shifted = real("fadd", real("fmul", x, 1 / math.log(2)), rounder)
        n = real("fsub", shifted, rounder)
        coarse = round(math.log(2) * 2**12) / 2**12  # so short that n * coarse is exact
        r = real("fsub", x, real("fmul", n, coarse))
        r = real("fsub", r, real("fmul", n, math.log(2) - coarse))
        series = self.number(1 / math.factorial(7), FLOAT32)
        for degree in range(6, -1, -1):
            series = real("fadd", real("fmul", series, r), 1 / math.factorial(degree))
        exponent = whole("sub", self._convert("bitcast", shifted, FLOAT32, INT32), 0x4B400000)
        half = whole("ashr", exponent, 1)  # two factors reach subnormal results and overflow
        for part in (half, whole("sub", exponent, half)):
            power = whole("shl", whole("add", part, 127), 23)
            series = real("fmul", series, self._convert("bitcast", power, INT32, FLOAT32))
        return series

    def _integer(self, op: Op, dtype: DType, *args: str) -> str:
        sign = "s" if dtypes.kind(dtype) == "signed" else "u"
        if op in _INTEGER:
            return self.binary(_INTEGER[op], dtype, *args)
        if op in (Op.LT, Op.LE):
            return self.binary(f"icmp {sign}{op.name.lower()}", dtype, *args)
        if op in (Op.MIN, Op.MAX):
            return self._intrinsic(f"{sign}{op.name.lower()}", dtype, *args)
        if op in (Op.NEG, Op.ABS):
            negated = self.binary("sub", dtype, self.number(0, dtype), args[0])
            if op is Op.NEG:
                return negated
            return args[0] if sign == "u" else self._intrinsic("smax", dtype, args[0], negated)
        return self.divide(op, dtype, *args, signed=sign == "s")

    def divide(self, op: Op, dtype: DType, left: str, right: str, *, signed: bool) -> str:
        """DIV, FLOORDIV or MOD. The divisors that would trap never reach the processor."""
        by_zero = self.binary("icmp eq", dtype, right, 0)
        by_minus_one = self.binary("icmp eq", dtype, right, -1)
        traps = self.binary("or", BOOL, by_zero, by_minus_one) if signed else by_zero
        safe = self.select(traps, dtype, 1, right)
        quotient = self.binary("sdiv" if signed else "udiv", dtype, left, safe)
        rest = self.binary("sub", dtype, left, self.binary("mul", dtype, quotient, safe))
        if signed:
            quotient = self.select(
                by_minus_one, dtype, self._integer(Op.NEG, dtype, left), quotient
            )
        if signed and op is not Op.DIV:
            opposed = self.binary("icmp slt", dtype, self.binary("xor", dtype, rest, right), 0)
            down = self.binary("and", BOOL, opposed, self.binary("icmp ne", dtype, rest, 0))
            quotient = self.select(down, dtype, self.binary("sub", dtype, quotient, 1), quotient)
            rest = self.select(down, dtype, self.binary("add", dtype, rest, right), rest)
        return rest if op is Op.MOD else self.select(by_zero, dtype, 0, quotient)

    def _complex(self, op: Op, dtype: DType, left: str, right: str) -> str:
        """ADD, MUL, or DIV by a real number."""
        part, count = _part_of(dtype), 2 * self._lanes
        parts = Arithmetic(self._code, count)
        left, right = (
            self._code(f"bitcast {self.type(dtype)} {value} to {parts.type(part)}")
            for value in (left, right)
        )

        def pick(value: str, *pair: int) -> str:
            picks = [start + offset for start in range(0, count, 2) for offset in pair]
            return shuffle(self._code, element_type(part), value, count, picks)

        if op is Op.MUL:
            straight = parts.binary("fmul", part, left, pick(right, 0, 0))
            crossed = parts.binary("fmul", part, pick(left, 1, 0), pick(right, 1, 1))
            is_real = f"<{', '.join(['i1 1, i1 0'] * self._lanes)}>"
            sides = (parts.binary(sign, part, straight, crossed) for sign in ("fsub", "fadd"))
            result = parts.select(is_real, part, *sides)
        else:
            result = parts.binary(_FLOAT[op], part, left, pick(right, 0, int(op is not Op.DIV)))
        return self._code(f"bitcast {parts.type(part)} {result} to {self.type(dtype)}")

    def _widen(self, value: str, dtype: DType) -> str:
        if dtype != BFLOAT16 and _has_half_conversions() and self._lanes == 1:
            # Alone, it would be merged into a register, and wait for whatever last wrote that.
            lanes = self._code(f"insertelement <8 x i16> zeroinitializer, i16 {value}, i32 0")
            wide = Arithmetic(self._code, 8)._widen(self._code(f"freeze <8 x i16> {lanes}"), dtype)
            return shuffle(self._code, "float", self._code(f"freeze <8 x float> {wide}"), 8, [0])
        if dtype != BFLOAT16 and _has_half_conversions():
            half = vector_type("half", self._lanes)
            value = self._code(f"bitcast {self.type(dtype)} {value} to {half}")
            return self._code(f"fpext {half} {value} to {self.type(FLOAT32)}")
        bits = self.binary("shl", INT32, self._convert("zext", value, dtype, INT32), 16)
        if dtype != BFLOAT16:
            moved = self.binary("lshr", INT32, self.binary("and", INT32, bits, 0x7FFF0000), 3)
            finite = self.binary("fmul", FLOAT32, self._as_float(moved), 2.0**112)
            size = self.select(
                self.binary("icmp uge", INT32, moved, 0x7C00 << 13),
                INT32,
                self.binary("or", INT32, moved, 0x7F800000),
                self._as_bits(finite),
            )
            bits = self.binary("or", INT32, size, self.binary("and", INT32, bits, -(2**31)))
        return self._as_float(bits)

    def _narrow(self, value: str, dtype: DType) -> str:
        """Round a float32 to nearest, ties to even."""
        if dtype != BFLOAT16 and _has_half_conversions():
            half = vector_type("half", self._lanes)
            value = self._code(f"fptrunc {self.type(FLOAT32)} {value} to {half}")
            return self._code(f"bitcast {half} {value} to {self.type(dtype)}")

        def whole(instruction: str, left: str, right: str | float) -> str:
            return self.binary(instruction, INT32, left, right)

        def rounded(bits: str, dropped: int) -> str:
            is_odd = whole("and", whole("lshr", bits, dropped), 1)
            bias = whole("add", is_odd, 2 ** (dropped - 1) - 1)
            return whole("lshr", whole("add", bits, bias), dropped)

        bits = self._as_bits(value)
        result, nan = rounded(bits, 16), 0x7FC0
        if dtype != BFLOAT16:
            size, nan = whole("and", bits, 2**31 - 1), 0x7E00
            normal = rounded(whole("sub", size, 112 << 23), 13)
            normal = self._intrinsic("umin", INT32, normal, self.number(0x7C00, INT32))
            # Next to one half, a float32's last place is a float16's smallest step.
            tiny = self._as_bits(self.binary("fadd", FLOAT32, self._as_float(size), 0.5))
            is_tiny = whole("icmp ult", size, 113 << 23)
            size = self.select(is_tiny, INT32, whole("sub", tiny, 126 << 23), normal)
            result = whole("or", size, whole("and", whole("lshr", bits, 16), 0x8000))
        result = self.select(self.binary("fcmp uno", FLOAT32, value, value), INT32, nan, result)
        return self._convert("trunc", result, INT32, dtype)

    def _as_float(self, bits: str) -> str:
        return self._convert("bitcast", bits, INT32, FLOAT32)

    def _as_bits(self, value: str) -> str:
        return self._convert("bitcast", value, FLOAT32, INT32)


def _has_half_conversions() -> bool:
    """Without them LLVM calls a support library that the process may not have."""
    return jit.has_feature("f16c") or not jit.is_x86()


def _part_of(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize == 8 else FLOAT64


def _bits_of(dtype: DType) -> DType:
    return INT32 if dtype == FLOAT32 else dtypes.INT64
