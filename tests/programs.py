"""Random ONNX graphs of views, elementwise work, gathers and scatters, grown a node at a time.

NumPy follows along only for the shapes. ONNX Runtime is the oracle for the values.
"""

import numpy as np
from helpers import build
from hypothesis import strategies as st

END = 2**63 - 1


class Graph:
    def __init__(self, draw):
        self.draw = draw
        self.lines = []
        self.feed = {}
        self.constants = {}
        self.static = {}
        self.rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        self.shapes = {}  # of the float tensors

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def input(self, array):
        name = f"in{len(self.feed)}"
        self.feed[name] = np.asarray(array)
        self.static[name] = [axis for axis in range(np.ndim(array)) if self.pick(False, True)]
        return name

    def floats(self, shape):
        return self.input(np.asarray(self.rng.integers(-4, 5, shape), np.float32))

    def const(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, np.int64)
        return name

    def numbers(self, value):
        """Integers that are fixed, or known only at run time."""
        if self.pick(True, True, False):
            return self.const(value)
        name = self.input(np.asarray(value, np.int64))
        self.static[name] = range(np.ndim(value))
        return name

    def op(self, op, *inputs, **attributes):
        name = f"v{len(self.lines)}"
        listed = ", ".join(
            f"{key} = {value!r}".replace("'", '"') for key, value in attributes.items()
        )
        self.lines.append(f"{name} = {op}{f'<{listed}>' if listed else ''}({', '.join(inputs)})")
        return name

    def extent(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.const(axis))

    def ids(self, extent, shape):
        return self.input(self.rng.integers(-extent, max(extent, 1), shape))

    def like(self, shape):
        """A float tensor of this shape: an earlier one, a broadcast or a new input."""
        earlier = [name for name, known in self.shapes.items() if known == tuple(shape)]
        source = self.pick("new", "expanded", *earlier, *earlier)
        if source == "expanded":
            narrow = [self.pick(n, 1) for n in shape][self.pick(0, 1) :]
            return self.op("Expand", self.floats(narrow), self.numbers(list(shape)))
        return self.floats(shape) if source == "new" else source

    def bounds(self, extent):
        ends = [0, 1, 2, -1, -2, extent - 1, extent, extent + 1]
        step = self.pick(1, 1, 1, 2, 3, -1, -2)
        start = self.pick(0 if step > 0 else -1, *ends)
        stop = self.pick(*[END if step > 0 else -END] * 3, *ends)
        # ONNX starts a backward slice from far below at the first element, and Python nowhere.
        start = 0 if step < 0 and start < -extent else start
        return start, stop, step

    def slice(self, x, axis, bounds):
        start, stop, step = bounds
        return self.op(
            "Slice",
            x,
            self.numbers([start]),
            self.numbers([stop]),
            self.const([axis]),
            self.const([step]),
        )

    def reduction(self):
        return {"reduction": self.pick("none", "none", "add", "mul", "max", "min")}

    def model(self, outputs):
        return build("\n".join(self.lines), self.feed, outputs, self.constants, static=self.static)


def resized(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def sliced(g, x, shape, axis):
    bounds = g.bounds(shape[axis])
    return g.slice(x, axis, bounds), resized(shape, axis, len(range(shape[axis])[slice(*bounds)]))


def transposed(g, x, shape, axis):
    perm = g.draw(st.permutations(range(len(shape))))
    return g.op("Transpose", x, perm=list(perm)), tuple(shape[a] for a in perm)


def reshaped(g, x, shape, axis):
    if 0 in shape or len(shape) > 3:
        return g.op("Flatten", x, axis=axis), (
            int(np.prod(shape[:axis])),
            int(np.prod(shape[axis:])),
        )
    target = g.pick([*[0] * axis, -1], [-1, shape[axis]], resized(shape, axis, -1, 1), shape[::-1])
    result = np.empty(shape).reshape([n or shape[a] for a, n in enumerate(target)]).shape
    return g.op("Reshape", x, g.const(target)), result


def concatenated(g, x, shape, axis):
    extra = g.pick(shape[axis], 1, 2)
    parts = g.draw(st.permutations([x, g.like(resized(shape, axis, extra))]))
    return g.op("Concat", *parts, axis=axis), resized(shape, axis, shape[axis] + extra)


def tiled(g, x, shape, axis):
    repeats = resized([1] * len(shape), axis, 2)
    return g.op("Tile", x, g.const(repeats)), resized(shape, axis, 2 * shape[axis])


def combined(g, x, shape, axis):
    other = g.like(g.pick(shape, resized(shape, axis, 1), shape[axis:]))
    op = g.pick("Add", "Mul", "Sub", "Max", "Where")
    return g.op(op, *([g.op("Less", x, other)] * (op == "Where")), x, other), shape


def opaque(g, x, shape, axis):
    return g.op(g.pick("Floor", "Relu", "Neg"), x), shape


def gathered(g, x, shape, axis):
    count = g.pick([], [1], [5], [2, 3]) if shape[axis] else [0]
    count = [4] if not count and len(shape) == 1 else count
    return g.op("Gather", x, g.ids(shape[axis], count), axis=axis), resized(shape, axis, *count)


def scatter_rows(g, x, shape, axis, index, count, updates=None):
    """`x[:, index] = u`, in one of the ways that exporters spell it."""
    updates, rank = updates or g.like(resized(shape, axis, count)), len(shape)
    if g.pick(True, False):
        spread = (
            g.op("Unsqueeze", index, g.const([a for a in range(rank) if a != axis]))
            if rank > 1
            else index
        )
        spread = g.op("Expand", spread, g.op("Shape", updates))
        return g.op("ScatterElements", x, spread, updates, axis=axis, **g.reduction()), shape
    perm = [axis, *g.draw(st.permutations([a for a in range(rank) if a != axis]))]
    x, updates = (g.op("Transpose", tensor, perm=perm) for tensor in (x, updates))
    written = g.op(
        "ScatterND", x, g.op("Unsqueeze", index, g.const([-1])), updates, **g.reduction()
    )
    return g.op("Transpose", written, perm=np.argsort(perm).tolist()), shape


def index_assigned(g, x, shape, axis):
    count = g.pick(1, 3, 12, shape[axis]) if shape[axis] else 0
    return scatter_rows(g, x, shape, axis, g.ids(shape[axis], [count]), count)


def slice_assigned(g, x, shape, axis):
    bounds = g.bounds(shape[axis])
    positions = np.arange(shape[axis])[slice(*bounds)]
    if g.pick(True, True, False):
        index = g.slice(g.op("Range", g.const(0), g.extent(x, axis), g.const(1)), 0, bounds)
    else:
        positions = positions[: len(positions) - g.pick(0, 0, 1)]
        if shape[axis] and g.pick(False, False, True):  # any places, some of them twice
            positions = g.rng.integers(0, shape[axis], g.pick(1, 3, 6))
        index = g.const(positions - g.pick(0, shape[axis]))
    is_whole_slice = len(positions) == len(range(shape[axis])[slice(*bounds)])
    if is_whole_slice and g.pick(
        True, False
    ):  # an update computed from the very elements that it replaces
        own = g.op("Neg", g.slice(x, axis, bounds))
        g.shapes[own] = resized(shape, axis, len(positions))
    return scatter_rows(g, x, shape, axis, index, len(positions))


def box_assigned(g, x, shape, axis):
    """`x[a:b, c:d] = u` with a grid of index tuples, as the older exporter spells it."""
    axes, extents = [], []
    for a in range(axis + 1):
        bounds = g.bounds(shape[a]) if g.pick(True, False) else (0, END, 1)
        index = g.slice(g.op("Range", g.const(0), g.extent(x, a), g.const(1)), 0, bounds)
        axes.append(g.op("Unsqueeze", index, g.const([k for k in range(axis + 2) if k != a])))
        extents.append(len(range(shape[a])[slice(*bounds)]))
    grid = axes[0]
    for index in axes[1:]:
        grid = g.op("Add", grid, index)
    tuples = g.op("Concat", *(g.op("Expand", a, g.op("Shape", grid)) for a in axes), axis=-1)
    updates = g.like((*extents, *shape[axis + 1 :]))
    return g.op("ScatterND", x, tuples, updates, **g.reduction()), shape


def mask_assigned(g, x, shape, axis):
    """`x[mask] = value`, for a mask over the leading axes."""
    mask = g.input(g.rng.random(shape[: axis + 1]) < g.pick(0.5, 0.5, 0, 1))
    tuples = g.op("Transpose", g.op("NonZero", mask), perm=[1, 0])
    rest = g.op("Slice", g.op("Shape", x), g.const([axis + 1]), g.const([END]))
    size = g.op("Concat", g.op("Shape", tuples, end=1), rest, axis=0)
    updates = g.op("Expand", g.floats(g.pick((), shape[axis + 1 :])), size)
    if g.pick(False, False, True):
        updates = g.op("Add", updates, g.op("GatherND", g.like(shape), tuples))
    return g.op("ScatterND", x, tuples, updates, **g.reduction()), shape


def nested_assigned(g, x, shape, axis):
    """`x[a:b][c:d] = u`: a write into a slice, which is then written back."""
    bounds = g.bounds(shape[axis])
    count = len(range(shape[axis])[slice(*bounds)])
    taken = g.slice(x, axis, g.pick(bounds, bounds, bounds, (0, count, 1)))
    inner = g.draw(st.integers(0, len(shape) - 1))
    part, _ = g.pick(slice_assigned, index_assigned)(g, taken, resized(shape, axis, count), inner)
    index = g.slice(g.op("Range", g.const(0), g.extent(x, axis), g.const(1)), 0, bounds)
    return scatter_rows(g, x, shape, axis, index, count, part)


VIEWS = [sliced, transposed, reshaped, concatenated, tiled]
ASSIGNMENTS = [slice_assigned, slice_assigned, box_assigned, nested_assigned, mask_assigned]
EVERYTHING = [
    *VIEWS,
    combined,
    combined,
    opaque,
    gathered,
    gathered,
    index_assigned,
    index_assigned,
    *ASSIGNMENTS,
]


@st.composite
def programs(draw, steps=tuple(EVERYTHING), extents=(2, 3, 4, 5, 9, 1, 0)):
    """A model and a feed for it."""
    g = Graph(draw)
    shape = tuple(draw(st.lists(st.sampled_from(extents), min_size=1, max_size=3)))
    x = g.floats(shape)
    g.shapes[x] = shape
    made = []
    for step in draw(st.lists(st.sampled_from(steps), min_size=1, max_size=7)):
        if made and g.pick(False, False, False, True):
            x = g.pick(*made)
        shape = g.shapes[x]
        x, shape = step(g, x, shape, draw(st.integers(0, len(shape) - 1)))
        g.shapes[x] = tuple(shape)
        made.append(x)
    outputs = dict.fromkeys([made[-1], *draw(st.lists(st.sampled_from(made), max_size=2))])
    return g.model(outputs), g.feed
