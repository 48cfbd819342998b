"""Segments that are given by their offsets, as ids that a scatter can use."""

from strew.ir import algebra, indexing
from strew.ir.composer import Composer
from strew.ir.expr import ONE, ZERO, Buffer, Expr, load, variables
from strew.ir.indexing import Write
from strew.ir.polynomial import total
from strew.ir.reductions import SUM


def ranks(compose: Composer, offsets: Buffer, length: Expr) -> Buffer:
    """For each position below `length`, how many of the offsets along the last axis it has reached.

    Segment `s` is the positions of rank `s + 1`. Those before the first offset have rank 0.
    """
    indexing.check_index_type(offsets)
    domain, size = variables(offsets.shape), total(length, ONE)
    coords = (*domain[:-1], algebra.checked(load(offsets, domain), size))
    starts = compose.write(Write((*offsets.shape[:-1], size), ZERO, domain, coords, ONE, SUM))
    found = compose.running_sum(compose.narrow(starts, offsets.rank - 1, ZERO, length))
    found.ascends = True
    return found
