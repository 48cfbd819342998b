"""The schedule for a sum along trailing axes."""

from dataclasses import replace

from strew.backends.shared.actions import Action
from strew.backends.shared.machine import Filler, Machine
from strew.ir import facts, host
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.statements import Gather, Scatter

# Up to so many float32 values are summed in float32. Each lane then takes 256 of them.
_SHORT_SUM = 4096


class DenseSum:
    def __init__(self, scatter: Scatter, epilogue: Gather | None, machine: Machine) -> None:
        self._scatter, self._epilogue, self._machine = scatter, epilogue, machine
        self._length = host.evaluator([product(*scatter.extents[scatter.out.rank :])])
        self._fillers: dict[bool, Filler] = {}

    def bind(self, sizes: Env) -> list[Action]:
        is_long = self._length(sizes)[0] > _SHORT_SUM
        if is_long not in self._fillers:
            scatter = replace(self._scatter, reduce=replace(self._scatter.reduce, is_long=is_long))
            gather = facts.followed_by(facts.as_folds(scatter), self._epilogue)
            self._fillers[is_long] = Filler(gather, self._machine, product(*scatter.extents))
        return self._fillers[is_long].bind(sizes)
