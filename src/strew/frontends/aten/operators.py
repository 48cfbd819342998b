"""Every aten operator that the IR describes, by its name and overload."""

from strew.frontends.aten.arguments import Lowering
from strew.frontends.aten.bags import BAGS
from strew.frontends.aten.elements import ELEMENTS
from strew.frontends.aten.rows import ROWS
from strew.frontends.aten.slices import SLICES
from strew.frontends.aten.subscripts import SUBSCRIPTS

INDEXING: dict[str, Lowering] = {**BAGS, **ELEMENTS, **ROWS, **SLICES, **SUBSCRIPTS}
