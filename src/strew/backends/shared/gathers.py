"""The ways to run a Gather."""

import numpy as np

from strew.backends.shared.actions import Action, Alias, Runner
from strew.backends.shared.machine import Filler, Machine
from strew.backends.shared.nests import Nest
from strew.ir import algebra, facts, host
from strew.ir.expr import Buffer, Expr, Op, find, loaded
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.statements import Gather
from strew.ir.vectors import elements_of


def gather_runner(gather: Gather, spare: frozenset[Buffer], machine: Machine) -> Runner:
    out = gather.out
    if out.rank == 1 and (elements := elements_of(gather.value, *gather.domain)):
        return _Vector(out, elements, machine)
    position = algebra.flatten(gather.domain, out.shape)
    reads = find(Op.LOAD, gather.value)
    # What explains a bad index must outlive the kernel.
    indices = loaded(
        *find(Op.CHECKED, gather.value), *(case.args[0] for case in find(Op.CASE, gather.value))
    )
    for donor in (source for source in loaded(gather.value) if source not in indices):
        own = [read for read in reads if read.payload is donor]
        aligned = all(algebra.flatten(read.args, donor.shape) is position for read in own)
        fits = donor.dtype == out.dtype and product(*donor.shape) is product(*out.shape)
        if donor in spare and aligned and fits:
            in_place = algebra.Rewriter(dict.fromkeys(own, facts.element(out)))
            return _Overwriter(gather.rewritten(in_place), donor, machine)
    return Filler(gather, machine)


class _Vector:
    """A short vector that dimensions alone decide needs no kernel."""

    def __init__(self, out: Buffer, elements: list[Expr], machine: Machine) -> None:
        self._machine = machine
        self._out, self._values = out, host.evaluator(elements)

    def bind(self, sizes: Env) -> list[Action]:
        out, vector = self._out, np.array(self._values(sizes), self._out.dtype)
        return [lambda env: env.update({out: self._machine.copy_of(vector)})]


class _Overwriter:
    """Computes an elementwise result in the memory of an operand that nobody needs any more."""

    def __init__(self, gather: Gather, donor: Buffer, machine: Machine) -> None:
        self._out, self._donor = gather.out, donor
        self._shape = host.evaluator(gather.out.shape)
        is_reshape = gather.value is facts.element(gather.out)
        self._kernel = None if is_reshape else machine.kernel(Nest.of(gather))

    def bind(self, sizes: Env) -> list[Action]:
        shape = self._shape(sizes)

        def take_over(env: Env) -> None:
            env[self._out] = env[self._donor].reshape(shape)

        start = Alias(self._out, self._donor) if self._donor.shape == self._out.shape else take_over
        return [start, *([] if self._kernel is None else self._kernel.bind(sizes))]
