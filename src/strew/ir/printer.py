"""Statements as the loops that they mean: `out[I[i], j] += w[i] * x[J[i], j]`."""

from strew.ir import polynomial
from strew.ir.expr import ONE, Expr, Op, Shape
from strew.ir.statements import Loop, Positions, Scan, Scatter

_LETTERS = "ijklmnpq"
_COMPARISON, _SUM, _PRODUCT, _ATOM = range(4)
_INFIX = {
    Op.LT: ("<", _COMPARISON),
    Op.LE: ("<=", _COMPARISON),
    Op.EQ: ("==", _COMPARISON),
    Op.ADD: ("+", _SUM),
    Op.SUB: ("-", _SUM),
    Op.MUL: ("*", _PRODUCT),
    Op.DIV: ("/", _PRODUCT),
    Op.FLOORDIV: ("//", _PRODUCT),
    Op.MOD: ("%", _PRODUCT),
}


def show_statement(statement: Loop, out: str | None = None) -> str:
    name = statement.out.name if out is None else out
    if isinstance(statement, Positions):
        return f"{name} = each {show_shape(statement.domain)} where {show(statement.value)}"
    if isinstance(statement, Scan):
        return f"{name}{show_shape(statement.domain)} = running sum of {show(statement.value)}"
    if not isinstance(statement, Scatter):
        return f"{name}{show_shape(statement.domain)} = {show(statement.value)}"
    text = f"{name}{show_shape(statement.coords)} {statement.reduce.symbol} {show(statement.value)}"
    return text if statement.include_self else f"{text}  (without the base)"


def show_shape(exprs: Shape) -> str:
    return f"[{', '.join(map(show, exprs))}]"


def show(expr: Expr, context: int = _COMPARISON) -> str:
    text, strength = _spell(expr)
    return f"({text})" if strength < context else text


def _spell(expr: Expr) -> tuple[str, int]:
    op, args = expr.op, expr.args
    if op is Op.CHECKED:  # every index is checked, so that goes without saying
        return _spell(args[0])
    if op is Op.SUM:
        return _spell_sum(expr)
    if op is Op.PRODUCT:
        shown = [arg for arg in args if not _is_stretch_flag(arg)]
        if len(shown) == 1:  # so does broadcasting
            return _spell(shown[0])
        return " * ".join(
            show(arg, _ATOM) for arg in sorted(shown or args, key=_reading_order)
        ), _PRODUCT
    if op in _INFIX:
        sign, strength = _INFIX[op]
        return f"{show(args[0], strength)} {sign} {show(args[1], strength + 1)}", strength
    return _spell_atom(expr), _ATOM


def _is_stretch_flag(expr: Expr) -> bool:
    test = expr.args[0].args[0] if expr.op is Op.CAST and expr.args[0].op is Op.NOT else expr
    return test.op is Op.EQ and test.args[1] is ONE and test.is_invariant


def _spell_atom(expr: Expr) -> str:
    op, payload = expr.op, expr.payload
    if op is Op.CONST:
        return str(expr.scalar)
    if op is Op.VAR:
        return _LETTERS[payload] if 0 <= payload < len(_LETTERS) else f"i{abs(payload)}"
    if op is Op.DIM:
        return f"{payload[0].name}.shape[{payload[1]}]"
    if op is Op.ITEM:
        return f"{payload[0].name}.flat[{payload[1]}]"
    if op is Op.LOAD:
        return f"{payload.name}{show_shape(expr.args)}"
    name = expr.dtype.name if op is Op.CAST else op.name.lower()
    return f"{name}({', '.join(map(show, expr.args))})"


def _spell_sum(expr: Expr) -> tuple[str, int]:
    found = polynomial.terms(expr)
    text = ""
    for monomial in sorted(found, key=lambda m: (found[m] < 0, m is ONE, _reading_order(m))):
        scale = abs(found[monomial])
        if monomial is ONE:
            term = str(scale)
        else:
            term = show(monomial, _PRODUCT) if scale == 1 else f"{scale} * {show(monomial, _ATOM)}"
        sign = "-" if found[monomial] < 0 else "+"
        text += f" {sign} {term}" if text else sign.strip("+") + term
    return text, _SUM if len(found) > 1 or text.startswith("-") else _PRODUCT


def _reading_order(expr: Expr) -> tuple[int, tuple[int, int]]:
    return min((var.payload for var in expr.variables), default=-1), expr.order
