"""Every aten operator that the IR describes, by its name and overload."""

from collections.abc import Sequence

from strew.frontends.aten.arguments import Lowering, Number, number
from strew.frontends.aten.bags import BAGS
from strew.frontends.aten.elements import ELEMENTS
from strew.frontends.aten.rows import ROWS
from strew.frontends.aten.slices import SLICES
from strew.frontends.aten.subscripts import SUBSCRIPTS
from strew.frontends.numpy.recipes import Recipe
from strew.ir.composer import Composer
from strew.ir.expr import Buffer

INDEXING: dict[str, Lowering] = {**BAGS, **ELEMENTS, **ROWS, **SLICES, **SUBSCRIPTS}


def lower_array_function(
    compose: Composer, tensors: Sequence[Buffer], numbers: Sequence[Number], text: str
) -> list[Buffer]:
    """One of the operators `torch.ops.strew.*`, which all have these arguments."""
    recipe = Recipe.parse(text)
    named = dict(zip(recipe.names, tensors, strict=True))
    return list(recipe(compose, *(number(compose, n) for n in numbers), **named))
