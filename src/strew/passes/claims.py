"""Decides which work is worth taking from the runtime that would otherwise do it."""

import math
from collections.abc import Callable

from strew.ir import facts
from strew.ir.expr import ONE, Buffer, Op, Value, loaded
from strew.ir.program import Program, is_view
from strew.ir.statements import Gather, Loop, Opaque, Positions, Scatter, Statement, Sweep

# A lookup with fewer elements than this costs less than leaving the other runtime for it.
_TRIVIAL_SIZE = 4096


class Claims:
    """`claimed` results are ours even if the other runtime needs them.

    `touched` results follow from claimed ones through the IR alone. They are ours when only
    kernels need them, since handing them over would be one more round trip.
    """

    def __init__(self, program: Program, can_delegate: Callable[[Statement], bool]) -> None:
        self._program = program
        self.claimed: set[Value] = set()
        self.touched: set[Value] = set()
        users, indices = program.users(), self._scatter_indices()
        statements = program.statements
        takes_all = not any(isinstance(statement, Opaque) for statement in statements)
        takes_all &= any(isinstance(s, Scatter) or _is_lookup(s) for s in statements)
        for statement in statements:
            if not isinstance(statement, Loop):
                continue
            sources = loaded(*statement.expressions)
            if isinstance(statement, Scatter) or takes_all or not can_delegate(statement):
                claims = True
            elif isinstance(statement, Sweep) or is_view(statement.value):
                claims = False
            else:
                continues = any(s in self.claimed and len(users[s]) == 1 for s in sources)
                claims = continues or self._gains(statement, indices)
            if claims:
                self.claimed.add(statement.out)
            selects = isinstance(statement, Positions) and statement.out in indices
            if claims or selects or self.touched.intersection(sources):
                self.touched.add(statement.out)

    def _gains(self, gather: Gather, scatter_indices: set[Buffer]) -> bool:
        if not _is_lookup(gather) or not any(
            coord.variables for coord in gather.value.args if coord.has(Op.CHECKED, Op.LOAD)
        ):
            return False
        if scatter_indices.intersection([gather.out, *loaded(*gather.value.args)]):
            return True  # the graph is cut here anyway
        shape = gather.out.static_shape
        if shape is not None and math.prod(shape) < _TRIVIAL_SIZE:
            return False
        moves_single_elements = gather.value.args[-1].has(Op.LOAD)
        return moves_single_elements or any(map(self._is_expanded, gather.operands[1:]))

    def _is_expanded(self, index: Value) -> bool:
        view = self._program.definition(index)
        return view is not None and any(
            var.extent is not ONE and var not in view.value.variables for var in view.domain
        )

    def _scatter_indices(self) -> set[Buffer]:
        """Every buffer that some scatter's coordinates are computed from."""
        found: set[Buffer] = set()
        for statement in reversed(self._program.statements):
            if isinstance(statement, Scatter):
                found.update(loaded(*statement.coords))
            elif isinstance(statement, Gather) and statement.out in found:
                found.update(loaded(statement.value))
        return found


def _is_lookup(statement: Statement) -> bool:
    if not isinstance(statement, Gather) or statement.value.op is not Op.LOAD:
        return False
    return facts.is_data_dependent(statement.value) or statement.value.has(Op.CHECKED)
