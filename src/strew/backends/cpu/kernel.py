"""A loop nest that can be run at any size.

A new size compiles nothing. The exceptions are bounded: a few row widths, strides that turn out to
be 0 or 1, and prefetching.
"""

from collections.abc import Iterator
from dataclasses import replace

from strew.backends.cpu import jit, tiling
from strew.backends.cpu.codegen import compile_nest
from strew.backends.cpu.threads import Pool
from strew.backends.shared.actions import Action, Launch, Operands
from strew.backends.shared.nests import FlatNest, Nest, flatten
from strew.ir import algebra, host, loops, polynomial
from strew.ir.expr import ONE, ZERO, Expr, Op, const, find, walk
from strew.ir.facts import is_data_dependent
from strew.ir.host import Env
from strew.ir.polynomial import difference, product

MAX_WIDTHS = 4  # row widths that one kernel is compiled for, besides its general form
_MAX_SPECIAL_WIDTH = 1024
_MAX_PIECES = 8
# The work, in vectorized element operations, that makes a task or a compilation worth having.
_TASK_WORK = 1 << 16
_TASKS_PER_THREAD = 16
_CACHED_BYTES = 1 << 20  # in a table of this size, prefetching costs more than it saves

Fixed = tuple[tuple[Expr, int], ...]  # parameters, with the values that are compiled in


class Kernel:
    def __init__(self, nest: Nest, pool: Pool) -> None:
        self._nest, self._pool = nest, pool
        self._pieces = [_Piece(piece, pool) for piece in _split_cases(nest, _MAX_PIECES)]
        self._crossings = tiling.crossings(nest) if len(self._pieces) == 1 else []
        if self._crossings:
            self._crosses = host.evaluator([test for _, test in self._crossings])
        self._tiled: dict[int, list[_Piece]] = {}

    def bind(self, sizes: Env) -> list[Action]:
        pieces = self._pieces
        if self._crossings and 1 in (crosses := self._crosses(sizes)):
            axis, _ = self._crossings[crosses.index(1)]
            if axis not in self._tiled:
                self._tiled[axis] = [_Piece(n, self._pool) for n in tiling.tiled(self._nest, axis)]
            pieces = self._tiled[axis]
        if len(pieces) == 1:
            return pieces[0].bind(sizes)
        return [action for piece in pieces for action in piece.bind(sizes)]


def _split_cases(nest: Nest, pieces: int) -> Iterator[Nest]:
    """Cut the innermost loop where a concatenation changes source, so that each part vectorizes."""
    var = nest.domain[-1] if nest.independent and nest.grain is ONE else None
    for case in reversed(find(Op.CASE, nest.value)) if var is not None and pieces > 1 else ():
        if var is not None and case.has(Op.LOAD) and (found := loops.cut_of(case, (var,))):
            condition, cut = case.args[0], found[1]
            for taken, start, count in ((1, ZERO, cut), (0, cut, difference(var.extent, cut))):
                value = algebra.substitute(nest.value, {condition: const(taken, condition.dtype)})
                domain, (target, value) = loops.restrict(
                    nest.domain, (nest.target, value), len(nest.domain) - 1, start, count
                )
                part = replace(nest, domain=domain, target=target, value=value)
                yield from _split_cases(part, 1 if taken else pieces - 1)
            return
    yield nest


class _Piece:
    def __init__(self, nest: Nest, pool: Pool) -> None:
        self._pool = pool
        self._operands = Operands(nest.buffers)
        self._flat, atoms = flatten(nest)
        points = product(*(var.extent for var in nest.domain))
        work = product(nest.work or points, const(_cost(nest)))
        self._numbers = host.evaluator(
            [points, work, nest.grain, nest.tasks, _table_bytes(nest), *atoms]
        )
        self._widths, self._strides = _worth_fixing(self._flat)
        self._variants: dict[tuple[Fixed, bool], jit.Compiled] = {}
        self._known_widths: set[Fixed] = set()

    def bind(self, sizes: Env) -> list[Action]:
        points, work, grain, tasks, tables, *params = self._numbers(sizes)
        if not points:
            return []
        fixed = self._fixed(params, work) if self._widths or self._strides else ()
        variant = fixed, tables > _CACHED_BYTES
        compiled = self._variants.get(variant) or self._compile(*variant)
        if not tasks and work > _TASK_WORK and self._pool.threads > 1:
            tasks = min(self._pool.threads * _TASKS_PER_THREAD, work // _TASK_WORK, points // grain)
        return [Launch(self._pool.job(compiled, params, tasks or 1), self._operands)]

    def _fixed(self, params: list[int], work: int) -> Fixed:
        """The parameters to compile in, with their values. None of them changes a result."""
        strides = tuple(
            [(p, value) for p in self._strides if 0 <= (value := params[p.payload[0]]) < 2]
        )
        widths = tuple([(param, params[param.payload[0]]) for param in self._widths])
        if widths not in self._known_widths:
            if 4 * work < _TASK_WORK or len(self._known_widths) >= MAX_WIDTHS:
                return strides
            if not all(0 <= value <= _MAX_SPECIAL_WIDTH for _, value in widths):
                return strides
            self._known_widths.add(widths)
        return strides + widths

    def _compile(self, fixed: Fixed, prefetches: bool) -> jit.Compiled:
        flat = self._flat
        known = algebra.Rewriter({param: const(n) for param, n in fixed})
        flat = flat.over(tuple(map(known, flat.domain)), tuple(map(known, flat.expressions)))
        compiled = compile_nest(replace(flat, grain=known(flat.grain), prefetches=prefetches))
        self._variants[fixed, prefetches] = compiled
        return compiled


def _table_bytes(nest: Nest) -> Expr:
    """The size of the memory that one task reaches through indices."""
    sizes = {
        read.payload: product(
            const(read.dtype.itemsize),
            *(
                n
                for at, n in zip(read.args, read.payload.shape, strict=True)
                if at.op is not Op.TASK
            ),
        )
        for read in find(Op.LOAD, *nest.expressions)
        if is_data_dependent(read)
    }
    return polynomial.total(*sizes.values())


def _worth_fixing(flat: FlatNest) -> tuple[list[Expr], list[Expr]]:
    """The parameters that give a row's width, and those that give strides along it."""
    if not flat.independent:
        return [], []
    accesses, widths = find(Op.LOAD, flat.target, flat.value), []
    if any(access.args[0].has(Op.LOAD) for access in accesses):
        indices = find(Op.LOAD, *(access.args[0] for access in accesses))
        indices += [end for fold in find(Op.FOLD, flat.value) for end in fold.args[2:4]]
        for var in reversed(flat.domain[len(flat.domain) - flat.independent :]):
            if any(var in index.variables for index in indices):
                break
            widths += find(Op.PARAM, var.extent)
    last = next((var for var in reversed(flat.domain) if var.extent is not ONE), ONE)
    slopes = [polynomial.slope(access.args[0], last) for access in accesses if last is not ONE]
    return list(dict.fromkeys(widths)), find(Op.PARAM, *filter(None, slopes))


def _cost(nest: Nest) -> int:
    """Roughly what one evaluation costs, in units of one vectorized element operation."""
    weights = {Op.LOAD: 1, Op.DIV: 1, Op.SQRT: 1, Op.EXP: 8, Op.LOG: 24, Op.CHECKED: 6}
    inner = [p for p in walk(nest.target, nest.value) if p.variables.issuperset(nest.domain[-1:])]
    is_scalar = not nest.independent or any(
        part.op is Op.FOLD and part.args[2] in inner for part in inner
    )
    return max(1, sum(weights.get(part.op, 0) for part in inner)) * (4 if is_scalar else 1)
