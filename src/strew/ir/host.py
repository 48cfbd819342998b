"""Turns expressions over dimensions into Python functions, to be run before a loop starts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from strew.errors import StrewError, at_node
from strew.ir import dtypes
from strew.ir.expr import Expr, Op, walk
from strew.ir.statements import Requirement, shown_in

# The state of one run: an array for each value, and an int for each symbol.
Env = dict[Any, Any]

_FORMS = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "({0} // {1} if ({0} < 0) == ({1} < 0) else -(-{0} // {1})) if {1} else 0",
    Op.FLOORDIV: "{0} // {1} if {1} else 0",
    Op.MOD: "{0} % {1} if {1} else 0",
    Op.MIN: "{0} if {0} < {1} else {1}",
    Op.MAX: "{0} if {0} > {1} else {1}",
    Op.NEG: "-{0}",
    Op.ABS: "abs({0})",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.EQ: "{0} == {1}",
    Op.NOT: "not {0}",
    Op.WHERE: "{1} if {0} else {2}",
    Op.CASE: "{1} if {0} else {2}",
    Op.CAST: "{0}",
}


def is_computable(expr: Expr) -> bool:
    return expr.is_invariant and all(dtypes.is_exact(part.dtype) for part in walk(expr))


def evaluator(
    exprs: Sequence[Expr], functions: Mapping[Op, Callable[..., Any]] = {}
) -> Callable[[Env], tuple[int, ...]]:
    """A function that gives the expressions' values. Its source holds numbers, never names.

    `functions` replace Python's operators, for numbers that are symbolic themselves.
    """
    scope: dict[str, Any] = {"wrap": dtypes.wrap_integer}
    names: dict[Expr, str] = {}
    lines = ["def evaluate(env):"]
    for number, part in enumerate(walk(*exprs)):
        if part.op is Op.CONST:
            names[part] = f"({part.payload:d})"
            continue
        if part.op in (Op.DIM, Op.ITEM):
            scope[f"k{number}"], text = part, f"env[k{number}]"
        elif part.op in functions:
            scope[f"k{number}"] = functions[part.op]
            text = f"k{number}({', '.join(names[arg] for arg in part.args)})"
        else:
            text = _source(part, [names[arg] for arg in part.args])
            if part.dtype == dtypes.BOOL:
                text = f"1 if ({text}) else 0"
            elif part.dtype != dtypes.INT64:
                scope[f"k{number}"], text = part.dtype, f"wrap({text}, k{number})"
        names[part] = f"v{number}"
        lines.append(f"    v{number} = {text}")
    lines.append(f"    return ({''.join(names[expr] + ', ' for expr in exprs)})")
    exec("\n".join(lines), scope)
    function: Callable[[Env], tuple[int, ...]] = scope["evaluate"]
    return function


def _source(expr: Expr, args: list[str]) -> str:
    if expr.op is Op.SUM:
        coefficients, constant = expr.payload
        scaled = [a if c == 1 else f"{c:d} * {a}" for a, c in zip(args, coefficients, strict=True)]
        return " + ".join([*scaled, f"{constant:d}"] if constant else scaled)
    if expr.op is Op.PRODUCT:
        return " * ".join(args)
    if expr.op is Op.BROADCAST:
        return "".join(f"{arg} if {arg} != 1 else " for arg in args[:-1]) + args[-1]
    return _FORMS[expr.op].format(*args)


def violation(requirement: Requirement, show: Callable[[Expr], object]) -> StrewError:
    """The error for a requirement that does not hold. `show` gives a dimension's value or name."""
    shown = (
        f"[{', '.join(str(show(expr)) for expr in part)}]"
        if isinstance(part, tuple)
        else show(part)
        for part in requirement.shown
    )
    return requirement.error(requirement.message.format(*shown))


def checker(requirements: Sequence[tuple[Requirement, str]]) -> Callable[[Env], None]:
    """A function that raises for the first of the labelled requirements that does not hold."""
    conditions = evaluator([requirement.condition for requirement, _ in requirements])

    def check(env: Env) -> None:
        held = conditions(env)
        if 0 in held:
            requirement, label = requirements[held.index(0)]
            exprs = shown_in(requirement)
            values = dict(zip(exprs, evaluator(exprs)(env), strict=True))
            raise at_node(violation(requirement, values.__getitem__), label)

    return check
