"""Tells from a sample of a scatter's ids whether some place gets thousands of updates.

Counting them all would cost as much as the scatter. The sample depends on the ids alone, so the
answer is the same on every run.
"""

from collections.abc import Callable

from strew.backends.shared.actions import Action, Choice
from strew.backends.shared.machine import Filler, Machine
from strew.backends.shared.nests import Nest
from strew.ir import algebra
from strew.ir.dtypes import INT64, UINT8, UINT32
from strew.ir.expr import ONE, Buffer, const, load, variables
from strew.ir.host import Env
from strew.ir.polynomial import product, total
from strew.ir.rows import Rows
from strew.ir.statements import Gather

# One id of each stretch is drawn. Eight hits mean about 2,048 updates: a group of 8,192 is missed
# once in ten million times, and one of 100 is taken for long far less often than that.
STRETCH, _HITS = 256, 8
_SLOTS_PER_SAMPLE = 8
_GOLDEN_RATIO = 2654435769  # of 2**32. Its multiples fall in step with no pattern of ids.


class LongGroupTest:
    def __init__(self, rows: Rows, machine: Machine) -> None:
        extents, key, height = rows.identity
        samples = algebra.floordiv(product(*extents), const(STRETCH))
        (sample,) = domain = variables([samples])
        turn = algebra.mul(algebra.cast(sample, UINT32), const(_GOLDEN_RATIO, UINT32))
        step = algebra.cast(algebra.floordiv(turn, const(2**32 // STRETCH, UINT32)), INT64)
        place = algebra.unflatten(total(product(sample, const(STRETCH)), step), extents)
        key = algebra.substitute(key, dict(zip(variables(extents), place, strict=True)))
        slots = total(algebra.minimum(height, product(samples, const(_SLOTS_PER_SAMPLE))), ONE)
        self._hits = Buffer("hits", UINT8, [slots])
        hits = load(self._hits, [algebra.mod(key, slots)])
        # The kernel answers by the fault that it reports as a count goes out of range.
        counted = algebra.checked(total(algebra.cast(hits, INT64), ONE), const(_HITS), wraps=False)
        self._clear = Filler(Gather(self._hits, const(0, UINT8)), machine)
        self._count = machine.kernel(
            Nest(domain, hits, algebra.cast(counted, UINT8), independent=0, grain=samples)
        )
        self._guess = [False]

    def choice(
        self, sizes: Env, long: Callable[[], list[Action]], short: Callable[[], list[Action]]
    ) -> Action:
        test = [*self._clear.bind(sizes), *self._count.bind(sizes)]
        return Choice(test, self._hits, long, short, self._guess)
