"""Reads around slice writes: what one missed comes from its base, and what it hit from it."""

from strew.ir import algebra, boxes
from strew.ir.boxes import Box
from strew.ir.expr import Buffer, Expr, Op, variables
from strew.ir.program import Program, is_view
from strew.ir.statements import Loop, Scatter

# How many writes back a read is followed. It keeps a long chain's cost linear.
_MAX_STEPS = 64


def forward_reads(program: Program) -> Program:
    result = program.emptied()
    writes: dict[Buffer, tuple[Scatter, Box]] = {}

    def forwarded(read: Expr) -> Expr:
        for _ in range(_MAX_STEPS):
            if read.op is not Op.LOAD or read.payload not in writes or read.has(Op.CHECKED):
                break
            scatter, box = writes[read.payload]
            pairs = list(zip(box.spans, read.args, strict=True))
            if any(boxes.misses(span, coord) for span, coord in pairs):
                source = scatter.base
                domain = variables(scatter.out.shape)
                coords = list(read.args)
            else:
                places = (boxes.place_in(span, coord) for span, coord in pairs)
                source = box.value
                domain = box.domain
                coords = [p for p in places if p is not None]
                # Only the write knows that its value has the box's shape, and needs no cut.
                if len(coords) < len(pairs) or not is_view(source) or scatter.requires:
                    break
            read = algebra.substitute(source, dict(zip(domain, coords, strict=True)))
        return read

    rewrite = algebra.Rewriter({}, forwarded)
    for statement in program.statements:
        result.add(statement.rewritten(rewrite) if isinstance(statement, Loop) else statement)
        added = result.statements[-1]
        if isinstance(added, Scatter) and (box := boxes.box_of(added)):
            writes[added.out] = added, box
    return result
