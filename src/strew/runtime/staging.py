"""Orders a model's work so that it seldom passes between ONNX Runtime and our kernels."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from strew.ir.expr import Buffer, Expr, Op, Value
from strew.ir.program import Program
from strew.ir.statements import Gather, Statement
from strew.passes.fusion import Fused, Partition
from strew.runtime.segments import Segment
from strew.runtime.steps import Binding, symbols_of

Work = Fused | Statement


@dataclass(eq=False)
class Stage:
    """One step of a plan: a kernel, a session of ONNX Runtime, or a statement that runs alone."""

    work: Fused | Segment | Statement
    reads: list[Value]
    makes: list[Value]
    bindings: list[Binding] = field(default_factory=list)  # symbols that its results reveal


def stage(
    program: Program, partition: Partition, runs_alone: Callable[[Statement], bool]
) -> tuple[list[Binding], list[Stage]]:
    """The symbols that the inputs reveal, and the stages in order."""
    makers = {value: work for work in partition.steps for value in _makes(work)}
    sources = _symbol_sources(partition, makers)
    levels = _levels(partition, makers, sources, runs_alone)
    by_level: dict[int, list[Work]] = defaultdict(list)
    for work in partition.steps:
        by_level[levels[work]].append(work)
    stages = []
    for level in sorted(by_level, reverse=True):
        if level % 2:
            stages += [Stage(w, _reads(w, partition), _makes(w)) for w in by_level[level]]
        else:
            segment = Segment([w for w in by_level[level] if isinstance(w, Statement)])
            stages.append(Stage(segment, segment.uses(partition), []))

    home = {work: s for s in stages for work in _members(s)}
    revealing = {source for symbol, (source, _) in sources.items() if symbol.op is Op.ITEM}
    needed = [*(v for s in stages for v in s.reads), *map(partition.resolve, program.outputs)]
    for value in dict.fromkeys([*needed, *sorted(revealing, key=lambda value: value.serial)]):
        if value in makers and isinstance((maker := home[makers[value]]).work, Segment):
            maker.work.outputs[value] = None
            maker.makes.append(value)
    initial: list[Binding] = []
    for symbol, (source, position) in sources.items():
        owner = home[makers[source]] if source in makers else None
        if owner is not None and isinstance(owner.work, Segment) and source not in owner.makes:
            owner.work.dims.append(symbol)
        else:
            (initial if owner is None else owner.bindings).append((symbol, source, position))
    # A segment whose tensors were needed only for shapes that turned out to be known has no use.
    return initial, [s for s in stages if not isinstance(s.work, Segment) or s.makes or s.work.dims]


def _members(stage: Stage) -> list[Work]:
    return list(stage.work.statements) if isinstance(stage.work, Segment) else [stage.work]


def _makes(work: Work) -> list[Value]:
    return [work.out] if isinstance(work, Fused) else list(work.results)


def _reads(work: Work, partition: Partition) -> list[Value]:
    return (
        list(work.reads) if isinstance(work, Fused) else list(map(partition.resolve, work.operands))
    )


def _symbol_sources(
    partition: Partition, makers: dict[Value, Work]
) -> dict[Expr, tuple[Value, int]]:
    """Where each symbol that a kernel needs is read off.

    A dimension comes from a tensor that is handed over anyway, if one has it. Asking ONNX Runtime
    for the shape of an inner tensor can undo its fusions.
    """
    sources: dict[Expr, tuple[Value, int]] = {}
    for fused in (work for work in partition.steps if isinstance(work, Fused)):
        carriers: dict[Expr, tuple[Value, int]] = {
            extent: (buffer, axis)
            for buffer in fused.reads
            if not isinstance(makers.get(buffer), Fused)
            for axis, extent in enumerate(buffer.shape)
        }
        for symbol in symbols_of(fused):
            owner: Buffer = symbol.payload[0]
            own = partition.resolve(owner), symbol.payload[1]
            is_inner = symbol.op is Op.DIM and owner in makers
            sources.setdefault(symbol, carriers.get(symbol, own) if is_inner else own)
    return sources


def _levels(
    partition: Partition,
    makers: dict[Value, Work],
    sources: dict[Expr, tuple[Value, int]],
    runs_alone: Callable[[Statement], bool],
) -> dict[Work, int]:
    """Stages counted from the end, even for ONNX Runtime. All work runs as late as it can."""
    levels: dict[Work, int] = defaultdict(int)
    for work in reversed(partition.steps):
        is_ours = isinstance(work, Fused) or runs_alone(work)
        levels[work] += (levels[work] + is_ours) % 2
        needs = _reads(work, partition)
        if isinstance(work, Fused):
            needs += [sources[symbol][0] for symbol in symbols_of(work)]
        for maker in (makers[value] for value in needs if value in makers):
            levels[maker] = max(levels[maker], levels[work])
    # Two exceptions: a shape is taken where its tensor is made, and a node's results stay together.
    by_node: dict[object, int] = defaultdict(int)
    for work in partition.steps:
        if isinstance(work, Gather):
            measured = makers.get(partition.resolve(work.operands[0])) if work.measures else None
            if measured is not None and levels[measured] % 2 == 0:
                levels[work] = levels[measured]
            by_node[work.origin] = max(by_node[work.origin], levels[work])
    levels.update(
        (work, by_node[work.origin]) for work in partition.steps if isinstance(work, Gather)
    )
    return levels
