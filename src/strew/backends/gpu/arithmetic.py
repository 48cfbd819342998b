"""The IR's elementwise operations as Triton source. Every value is a block with two axes.

bfloat16 and the narrow formats are held as integers, so that moving one never changes a bit and
every device rounds alike. A complex value is a pair of blocks.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from strew.ir import dtypes
from strew.ir.dtypes import BFLOAT16, BOOL, FLOAT32, UINT32, DType
from strew.ir.expr import Expr, Op, const

Value = tuple[str, ...]  # the name of each part

_SIGNS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.LT: "<", Op.LE: "<=", Op.EQ: "=="}
_LOGICAL = {Op.ADD: "|", Op.MAX: "|", Op.MUL: "&", Op.MIN: "&", Op.EQ: "=="}


def stored_type(dtype: DType) -> DType:
    """What a kernel's pointer to such elements points to."""
    if dtypes.kind(dtype) == "complex":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return dtype if dtypes.is_native(dtype) and dtype != BOOL else np.dtype(f"i{dtype.itemsize}")


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{stored_type(dtype).name}"


class Source:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth, self._numbers = 1, itertools.count()

    def __call__(self, expression: str) -> str:
        """Add an assignment, and give the name of its result."""
        name = f"v{next(self._numbers)}"
        self.do(f"{name} = {expression}")
        return name

    def do(self, statement: str) -> None:
        self.lines.append("    " * self._depth + statement)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1


class Arithmetic:
    def __init__(self, code: Source) -> None:
        self._code = code

    def literal(self, constant: Expr) -> Value:
        """From its bits, since Triton drops the sign of a zero."""
        if constant.dtype == BOOL:
            return (self._code(f"zero == {1 - constant.payload}"),)
        stored = stored_type(constant.dtype)
        whole = np.dtype(f"i{stored.itemsize}")
        parts = np.frombuffer(np.asarray(constant.scalar).tobytes(), whole)
        return tuple(
            self._bitcast(self._code(f"tl.full([1, 1], {int(bits)}, tl.{whole.name})"), stored)
            for bits in parts
        )

    def select(self, condition: str, then: Value, otherwise: Value) -> Value:
        pairs = zip(then, otherwise, strict=True)
        return tuple(self._code(f"tl.where({condition}, {a}, {b})") for a, b in pairs)

    def apply(self, op: Op, dtype: DType, *args: Value) -> Value:
        """`dtype` is the operands' type."""
        kind = dtypes.kind(dtype)
        if dtypes.is_half(dtype):
            result = self.apply(op, FLOAT32, *(self.cast(arg, dtype, FLOAT32) for arg in args))
            return result if op in (Op.LT, Op.LE, Op.EQ) else self.cast(result, FLOAT32, dtype)
        if kind == "complex":
            return self._complex(op, stored_type(dtype), *args)
        names = [name for (name,) in args]
        if op in (Op.BITS, Op.FLOAT):
            return (self._bitcast(names[0], UINT32 if op is Op.BITS else FLOAT32),)
        if kind == "bool":
            text = f"{names[0]} ^ (zero == 0)" if op is Op.NOT else f" {_LOGICAL[op]} ".join(names)
        elif op in _SIGNS:
            text = f" {_SIGNS[op]} ".join(names)
        else:
            text = (self._float if kind == "float" else self._integer)(op, dtype, *names)
        return (self._code(text),)

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        code, name = self._code, value[0]
        if source == target:
            return value
        if dtypes.kind(target) == "complex":
            part = stored_type(target)
            if dtypes.kind(source) == "complex":
                return tuple(code(f"{own}.to({type_name(part)})") for own in value)
            return *self.cast(value, source, part), *self.literal(const(0, part))
        if source == BFLOAT16:
            wide = self._bitcast(code(f"{name}.to(tl.int32) << 16"), FLOAT32)
            return self.cast((wide,), FLOAT32, target)
        if dtypes.is_half(target) and source != FLOAT32:
            return self.cast(self.cast(value, source, FLOAT32), FLOAT32, target)
        if target == BFLOAT16:  # to nearest, and ties to even
            bits = self._bitcast(name, dtypes.INT32)
            rounded = f"({bits} + (({bits} >> 16) & 1) + 0x7FFF) >> 16"
            return (code(f"tl.where({name} == {name}, {rounded}, 0x7FC0).to(tl.int16)"),)
        if target == BOOL:
            return (code(f"({name} == 0) ^ (zero == 0)"),)  # Triton's != is false for NaN
        return (code(f"{name}.to({type_name(target)})"),)

    def _bitcast(self, name: str, dtype: DType) -> str:
        return self._code(f"{name}.to({type_name(dtype)}, bitcast=True)")

    def _float(self, op: Op, dtype: DType, left: str, right: str = "") -> str:
        if op in (Op.MIN, Op.MAX):  # a NaN on the left survives the comparison
            beats = f"{right} {'<' if op is Op.MIN else '>'} {left}"
            return f"tl.where({right} == {right}, tl.where({beats}, {right}, {left}), {right})"
        if op is Op.NEG:
            return f"{left} * {self.literal(const(-1, dtype))[0]}"
        # In float32, Triton's plain quotient and root are approximate.
        if op is Op.DIV:
            return f"tl.div_rn({left}, {right})" if dtype == FLOAT32 else f"{left} / {right}"
        return f"tl.{op.name.lower()}{'_rn' * (op is Op.SQRT and dtype == FLOAT32)}({left})"

    def _integer(self, op: Op, dtype: DType, left: str, right: str = "") -> str:
        code = self._code
        ((zero,), (one,)) = (self.literal(const(k, dtype)) for k in (0, 1))
        if op in (Op.MIN, Op.MAX):
            return f"tl.where({right} {'<' if op is Op.MIN else '>'} {left}, {right}, {left})"
        if op in (Op.NEG, Op.ABS):
            return (
                f"{zero} - {left}"
                if op is Op.NEG
                else f"tl.where({left} < {zero}, {zero} - {left}, {left})"
            )
        # Triton's integer division rounds toward zero.
        safe = code(f"tl.where({right} == {zero}, {one}, {right})")
        quotient = code(f"{left} // {safe}")
        rest = code(f"{left} - {quotient} * {safe}")
        if op is not Op.DIV:
            down = code(f"({rest} != {zero}) & (({rest} < {zero}) ^ ({safe} < {zero}))")
            quotient = code(f"tl.where({down}, {quotient} - {one}, {quotient})")
            rest = code(f"tl.where({down}, {rest} + {safe}, {rest})")
        return rest if op is Op.MOD else f"tl.where({right} == {zero}, {zero}, {quotient})"

    def _complex(self, op: Op, part: DType, left: Value, right: Value) -> Value:
        """ADD, SUB, MUL, or DIV by a real number."""
        (a, b), (c, d) = left, right
        if op is Op.MUL:
            return self._code(f"{a} * {c} - {b} * {d}"), self._code(f"{b} * {c} + {a} * {d}")
        pairs = (a, c), (b, c if op is Op.DIV else d)
        return tuple(self.apply(op, part, (x,), (y,))[0] for x, y in pairs)
