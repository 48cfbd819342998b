"""Saves small OneFlow graphs with OneFlow's own results. Run it where `oneflow` is installed.

`NAME.npz` has the inputs in order, and then the results.
"""

import shutil
from pathlib import Path

import numpy as np
import oneflow as flow
from oneflow import nn
from oneflow.nn import functional as F

rng = np.random.default_rng(0)


def real(*shape):
    return rng.standard_normal(shape).astype("f")


TABLE, ROWS, IDS, EACH = (
    real(6, 4),
    real(9, 4),
    rng.integers(5, size=9),
    rng.integers(5, size=(9, 4)),
)
PAIRS, CUBE = np.stack([rng.integers(6, size=9), rng.integers(4, size=9)], 1), real(5, 6, 7)


def assigned(x, key, value):
    x = x + 0
    x[key] = value
    return x


def layers():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 1, 1)),
        *(nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), nn.GroupNorm(2, 4), nn.Hardswish()),
        *(nn.ConvTranspose2d(4, 4, 2, 2), nn.AvgPool2d(3, 2, 1), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU()),
        nn.Softmax(1),
    )


def sequence():
    return nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 6), nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3))


def activations(x):
    names = "hardsigmoid mish relu6 selu sigmoid silu softplus softsign tanh".split()
    return [
        *(getattr(F, name)(x * 3) for name in names),
        F.elu(x, 0.5),
        F.hardtanh(x, -1, 0.5),
        F.leaky_relu(x, 0.1),
        F.log_softmax(x, 0),
    ]


def arithmetic(x, i):
    names = "abs ceil cos erf exp floor reciprocal round sign sin square".split()
    found = [getattr(flow, name)(x) for name in names]
    y = x.abs() + 1
    found += [
        y.sqrt(),
        y.rsqrt(),
        y.log(),
        y**x,
        y**1.5,
        x / y - x,
        -x,
        2 - x,
        x * y[0],
        x / 2,
        i * 2,
    ]
    found += [
        flow.maximum(x, y),
        flow.minimum(x, y[0]),
        x.clamp(-0.5, 0.5),
        x.clamp(min=0),
        i.float(),
    ]
    found += [
        flow.where(flow.logical_and(x > 0, x <= y), x, y),
        i == 2,
        x < y,
        flow.logical_not(x >= 1),
    ]
    found += [x.sum(), x.mean(1), flow.amax(x, 0), x.prod(0), x.argmax(1), x.T @ y, x.cumsum(0)]
    return [*found, x[None] @ y.T[None]]


def shapes(x):
    found = [x.reshape(10, -1), x.flatten(0, 1), x.unsqueeze(1).squeeze(1), x.permute(2, 0, 1)]
    found += [
        flow.cat([x, x], 1),
        flow.stack([x, x], -1),
        *x.split([2, 5], 2),
        x[:, :1].expand(-1, 3, -1),
    ]
    return [
        *found,
        flow.zeros_like(x) + flow.ones(7) + flow.arange(7),
        x[1:-1, 2, ::2],
        x.repeat(1, 2, 1),
    ]


def images(x):
    found = [F.interpolate(x, scale_factor=2.0), F.interpolate(x, size=(5, 9), mode="bilinear")]
    found += [
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        flow.flip(x, [1, 3]),
    ]
    return [
        *found,
        F.pad(x, [1, 0, 2, 1], value=2.0),
        F.prelu(x, x[0, :, 0, 0]),
        x.masked_fill(x > 0, 2.5),
        flow.tril(x),
    ]


PROGRAMS = {
    "images": (images, np.linspace(-2, 3, 96, dtype="f").reshape(2, 3, 4, 4) ** 3),
    "dim_scatter_update": (lambda t, i, r: flow.scatter(t, 0, i, r), TABLE, EACH, ROWS),
    "dim_scatter_add": (lambda t, i, r: flow.scatter_add(t, 0, i, r), TABLE, EACH[:7, :3], ROWS),
    "dim_scatter_mul": (lambda t, i, r: flow.scatter(t, 0, i, r, reduce="multiply"), TABLE, EACH, ROWS),
    "dim_scatter_update_scalar": (lambda t, i: flow.scatter(t, 0, i, 1.5), TABLE, EACH),
    "dim_scatter_add_scalar": (lambda t, i: flow.scatter(t, 0, i, 2, reduce="add"), EACH[:6], EACH),
    "scatter_nd": (lambda i, r: flow.scatter_nd(i, r, [6, 4]), PAIRS, real(9)),
    "scatter_nd_like": (lambda t, i, r: flow._C.scatterndlike(t, r, i), TABLE, IDS[:, None], ROWS),
    "tensor_scatter_nd_update": (flow.tensor_scatter_nd_update, TABLE, IDS[:, None], ROWS),
    "slice_update": (
        lambda t, r: [assigned(t, (slice(1, None, 2), slice(2, 4)), r), assigned(t, (0, -1), r[0, 0])], CUBE, real(2, 2, 7)
    ),
    "dim_gather": (lambda t, i: flow.gather(t, 0, i), TABLE, EACH),
    "gather": (lambda t, i: flow._C.gather(t, i, 1), CUBE, EACH),
    "gather_nd": (flow.gather_nd, TABLE, PAIRS),
    "subscripts": (lambda t, i: [t[i], t[:, i], t[i, i], flow.index_select(t, 1, i)], CUBE, IDS),
    "unsorted_segment_sum": (lambda r, i: flow._C.unsorted_segment_sum(r.T, i, 1, 6), ROWS, IDS),
    "layers": (layers(), real(2, 3, 12, 12)),
    "sequence": (sequence(), EACH),
    "activations": (activations, TABLE),
    "arithmetic": (arithmetic, ROWS, EACH),
    "shapes": (shapes, CUBE),
}  # fmt: skip


class Graph(nn.Graph):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def build(self, *args):
        return self.program(*args)


def record(path, program, *arrays):
    if isinstance(program, nn.Module):
        for weight in program.eval().state_dict().values():
            if weight.ndim == 1:  # so that no statistic or bias is neutral
                weight.data.copy_(rng.uniform(0.5, 1, weight.shape).astype("f"))
    graph = Graph(program)
    results = graph(*map(flow.tensor, arrays))
    results = results if isinstance(results, list) else [results]
    shutil.rmtree(path, ignore_errors=True)
    flow.save(graph, str(path))
    np.savez_compressed(path, *arrays, *(result.numpy() for result in results))


if __name__ == "__main__":
    for name, case in PROGRAMS.items():
        record(Path(__file__).with_name("oneflow") / name, *case)
