"""Short integer vectors, such as shapes, as expressions and as lists of their elements."""

from strew.ir import algebra, host
from strew.ir.expr import (
    Expr,
    Op,
    const,
    variables,
)

# Integer vectors up to this long are shapes, axes or bounds, and are followed element by element.
MAX_VECTOR = 64


def table(elements: list[Expr]) -> Expr:
    """The value of a vector with these elements."""
    (var,) = variables([const(len(elements))])
    value = elements[-1]
    for position in reversed(range(len(elements) - 1)):
        value = algebra.case(algebra.less(var, const(position + 1)), elements[position], value)
    return value


def elements_of(value: Expr, var: Expr) -> list[Expr] | None:
    """The elements of a short vector, if dimensions alone decide them."""
    if (
        var.extent.op is not Op.CONST
        or not 0 < var.extent.payload <= MAX_VECTOR
        or value.has(Op.LOAD)
    ):
        return None
    elements = [algebra.substitute(value, {var: const(i)}) for i in range(var.extent.payload)]
    return elements if all(map(host.is_computable, elements)) else None
