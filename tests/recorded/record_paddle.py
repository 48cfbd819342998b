"""Saves small Paddle programs with Paddle's own results. Run it where `paddlepaddle` is installed.

`NAME.npz` has the inputs in order, and then the results. With a folder as its argument, it saves a
ResNet-18 there instead, which is too large to keep. With `--only NAME...` it saves those programs.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

rng = np.random.default_rng(0)


def real(*shape):
    return rng.standard_normal(shape).astype("f")


def whole(high, *shape, dtype="int64"):
    return rng.integers(high, size=shape).astype(dtype)


TABLE, ROWS, IDS, EACH = real(6, 4), real(9, 4), whole(5, 9), whole(5, 9, 4)
PAIRS, CUBE, IMAGES = np.stack([whole(6, 9), whole(4, 9)], 1), real(5, 6, 7), real(2, 3, 12, 12)
BOUNDS = np.array(1), np.array(-1)


def assigned(x, key, value):
    x = x.clone()
    if not paddle.in_dynamic_mode():
        return paddle.static.setitem(x, key, value)
    x[key] = value
    return x


def along(reduce, include_self):
    return lambda t, i, r: paddle.put_along_axis(t, i, r, 0, reduce, include_self, broadcast=False)


class Layers(nn.Layer):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2D(3, 4, 3, 2, 1), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(3, 1, 1)),
            *(nn.Conv2D(4, 4, 3, padding="SAME", groups=4), nn.GroupNorm(2, 4), nn.Hardswish()),
            *(
                nn.Conv2DTranspose(4, 4, 2, 2),
                nn.InstanceNorm2D(4),
                nn.PReLU(4),
                nn.Pad2D([1, 0, 2, 1]),
            ),
            *(nn.AvgPool2D(3, 2, 1, ceil_mode=True), nn.Upsample(scale_factor=2), nn.Dropout()),
            nn.Upsample([5, 9], mode="bilinear"),
            *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU()),
        )

    def forward(self, x):
        return F.softmax(self.features(x))


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 8, padding_idx=1)
        self.layer, self.conv = nn.TransformerEncoderLayer(8, 2, 8), nn.Conv1D(8, 4, 2)
        self.norm = nn.BatchNorm1D(4)

    def forward(self, ids):
        return self.norm(self.conv(self.layer(self.words(ids)).transpose([0, 2, 1])))


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.backbone = paddle.vision.models.resnet18(num_classes=60)

    def forward(self, x):
        y = self.backbone(x).reshape([-1, 10, 6])
        y[..., :2] = F.sigmoid(y[..., :2]) * 2 - 0.5
        y[..., 2:4] = (F.sigmoid(y[..., 2:4]) * 2) ** 2
        return y


def activations(x):
    names = """elu hardsigmoid hardtanh leaky_relu log_softmax mish relu6 selu sigmoid silu softplus
    softsign swish tanh""".split()
    return [*(getattr(F, name)(x * 3) for name in names), F.gelu(x, approximate=True)]


def arithmetic(x, i):
    names = "abs ceil cos erf exp floor reciprocal round sign sin square".split()
    found = [getattr(paddle, name)(x) for name in names]
    found += [
        (y := x.abs() + 1).sqrt(),
        y.rsqrt(),
        y.log(),
        y**x,
        y**1.5,
        x / y - x,
        -x,
        2 - x,
        x * y,
    ]
    found += [
        paddle.full_like(x, float("-inf")),
        paddle.masked_fill(x, x > 0, 2),
        x.clip(min=0),
        x.var(0),
    ]
    found += [
        x.maximum(y),
        x.minimum(y),
        x.clip(-0.5, 0.5),
        (i - 2) // 2,
        (i - 2) % 3,
        x % y,
        i * 2,
    ]
    mask = ((x > 0) & (x <= 1)) | ~(x < -1) ^ (i == 2)
    found += [paddle.where(mask, x, y), (i != 1).astype("float32"), x >= y, mask.any(1), mask.all()]
    found += [
        x.sum(),
        x.mean(1),
        x.max(0),
        x.min(-1, keepdim=True),
        x.prod(0),
        mask.sum(0),
        x.argmax(1),
    ]
    return [
        *found,
        x.argmin(),
        x.cumsum(0),
        x.T @ y,
        paddle.matmul(x, y, transpose_y=True),
        *x.topk(2),
    ]


def shapes(x):
    n = paddle.shape(x)[0]
    found = [
        x.reshape([0, -1]),
        x.reshape([n * 2, -1]),
        x.flatten(0, 1),
        x.unsqueeze([0, 2]).squeeze(0),
    ]
    found += [
        paddle.concat([x, x], 1),
        paddle.stack([x, x], -1),
        *x.split(2, 1),
        *x.split([2, -1], 2),
    ]
    found += [x.tile([2, 1]), x[:, :1].expand([-1, 3, -1]), x[:, :1].expand_as(x), x.flip([0, 2])]
    found += [paddle.arange(n), paddle.full([n, 2], 1.5), paddle.zeros_like(x), x.tril(1), x.triu()]
    return [
        *found,
        x.unbind(1)[2],
        x + paddle.to_tensor(np.arange(7, dtype="f")),
        x[x > 0],
        (x > 1).nonzero(),
    ]


def graphs(x, i):
    geometric, ordered = paddle.geometric, i.sort()
    found = [geometric.send_u_recv(x, i, i.flip(0), how) for how in ("sum", "mean", "max")]
    found += [geometric.segment_mean(x, ordered), geometric.segment_min(x, ordered)]
    return [*found, geometric.send_u_recv(x, i, i, out_size=7), F.one_hot(i, 6)]


def windows(x):
    found = [
        F.interpolate(x, [1, 4], mode="bilinear"),
        F.conv2d(x, paddle.ones([2, 3, 1, 1]), stride=4, padding="SAME"),
    ]
    found += [
        F.max_pool2d(x, 2, 5, "SAME"),
        F.max_pool2d(x, 3, 2, ceil_mode=True),
        F.pixel_shuffle(x.tile([1, 4, 1, 1]), 2),
    ]
    return [
        *found,
        F.adaptive_avg_pool2d(x[..., :1, :1], 7),
        F.pad(x, [0, 0, 1, 0, 0, 2, 3, 0], value=2.0),
    ]


def others(x):
    found = [
        x[:, -9::-1],
        (x * 1e6) % 0.3,
        paddle.where(x > 0, x > 1, x < -1),
        F.normalize(x),
        x.argsort(1),
    ]
    found += [
        x.roll([1, -2], [0, 1]),
        paddle.einsum("ab,cb->ac", x, x),
        paddle.add_n([x, x, x]),
        x.amax(0),
    ]
    return [
        *found,
        x.logsumexp(1),
        F.log_sigmoid(x),
        *paddle.meshgrid(x[0], x[:, 1]),
        x.unstack(1)[1],
        x,
    ]


def padded_pools(x):
    found = [
        F.avg_pool2d(x, k, step, "SAME", exclusive=False) for k, step in ((3, 2), (2, 3), (4, 1))
    ]
    found += [F.avg_pool2d(x, 3, 2, [0, 1, 1, 0], True, exclusive) for exclusive in (False, True)]
    found += [F.avg_pool2d(x, 2, 3, 1, True), F.max_pool2d(x, 2, 3, 1, ceil_mode=True)]
    found += [F.avg_pool2d(x, 3, 2, "SAME", exclusive=False, data_format="NHWC")]
    found += [F.avg_pool3d(x[None], [2, 2, 3], 2, "SAME", exclusive=False)]
    return [*found, F.pad(x, [1, 2, 2, 1], "replicate", data_format="NHWC")]


def rounding(x, y, i):
    found = [x // y, x % y, x.astype("float64") // y.astype("float64"), i // -2, i % -2]
    found += [x.round(), paddle.round(x, 1), paddle.round(x * 9, -1), paddle.round(i, -1)]
    return [*found, i.floor(), i.ceil(), i.isnan(), x == y * 0 + 1e-20, (x > 0) < (y > 0), 2**y]


def reductions(x, i):
    found = [x.max(1), x.min(), x.amax(0), x.any(1), x.all(0).unsqueeze(0), x[:0].mean(0)]
    found += [i.sum(), i.sum(1, keepdim=True), i.prod(1), i[:0].sum(0), i.mean(1), (i > 5).mean(1)]
    found += [(i[:0] > 0).any(0), i[0, 0].sum(-1), (i % 3).exp().sum()]
    return [*found, F.log_softmax(x[::2] * 90), x.roll(3)]


def messages(x, y, source, target):
    geometric, modes = paddle.geometric, {"add": "max", "sub": "mean", "mul": "sum", "div": "min"}
    found = [geometric.send_ue_recv(x, y, source, target, *mode) for mode in modes.items()]
    found += [geometric.send_ue_recv(x, y[:, 0], source, target, "mul", out_size=target.max() + 3)]
    found += [geometric.send_ue_recv(x[:, :, None], y[:, None], source, target, out_size=7)]
    found += [geometric.send_uv(x, y[:, :1], source, target, how) for how in ("sub", "mul")]
    return [*found, geometric.send_u_recv((x * 9).astype("int32"), source, target, "mean")]


def counts(i, weights):
    found = [paddle.bincount(i, minlength=least) for least in (0, 9, i[:1] + 4)]
    found += [paddle.bincount(i.astype("int32"), weights), paddle.bincount(i, i) * 2]
    return [*found, paddle.bincount(i[:0], minlength=2)]


def repeats(x, times):
    found = [x.repeat_interleave(2), x.repeat_interleave(3, 0), x.repeat_interleave(times, 0)]
    return [*found, x.T.repeat_interleave(times.astype("int32"), -1)]


PROGRAMS = {
    "graphs": (graphs, ROWS, IDS),
    "windows": (windows, IMAGES),
    "others": (others, TABLE),
    "scatter_overwrite": (lambda t, i, r: paddle.scatter(t, i, r), TABLE, IDS, ROWS),
    "scatter_sum": (lambda t, i, r: paddle.scatter(t, i, r, False), TABLE, IDS[:, None], ROWS),
    "scatter_cancelling": (
        lambda t, i, r: paddle.scatter(t, i, r, False), TABLE, np.int32([2, 2]), np.stack([ROWS[0], -ROWS[0]])
    ),
    "scatter_one": (lambda t, i, r: paddle.scatter(t, i, r), TABLE, np.array(2), ROWS[0]),
    "scatter_nd": (lambda i, r: paddle.scatter_nd(i, r, [6, 4]), PAIRS, real(9)),
    "scatter_nd_add": (lambda t, i, r: paddle.scatter_nd_add(t, i, r), TABLE, IDS[:, None], ROWS),
    "put_along_axis_assign": (along("assign", True), TABLE, EACH, ROWS),
    "put_along_axis_broadcast": (lambda t, i: paddle.put_along_axis(t, i, 2.0, 1, "add"), TABLE, whole(4, 1, 3)),
    "take_along_axis": (
        lambda t, i: [paddle.take_along_axis(t, i, 0, False), paddle.take_along_axis(t, i[:, :1], 0)], TABLE, EACH
    ),
    "index_add": (lambda t, i, r: paddle.index_add(t.T, i, 1, r.T), TABLE, IDS, ROWS),
    "index_put": (lambda t, i, r: paddle.index_put(t, (i[:, 0], i[:, 1]), r), TABLE, PAIRS, real(9)),
    "index_put_sum": (lambda t, i, r: paddle.index_put(t, (i,), r, True), TABLE, IDS, ROWS),
    "index_put_mask": (lambda t, r: paddle.index_put(t, (t > 0,), r), TABLE, real(1)),
    "index_select": (lambda t, i: paddle.index_select(t, i, 1), CUBE, IDS),
    "gather": (
        lambda t, i, k: [paddle.gather(t, i, 1), paddle.gather(t, i[:, None]), paddle.gather(t, k)], CUBE, IDS, BOUNDS[0]
    ),
    "gather_nd": (lambda t, i: [paddle.gather_nd(t, i), paddle.gather_nd(t, i[:, :1])], TABLE, PAIRS),
    "subscripts": (
        lambda t, i: [t[i], t[:, i], t[i, i], t[i, :, i], assigned(t, i, 1.0), assigned(t, t > 0, 0.0), assigned(t, (slice(None), i), t[:, :1])],
        CUBE, IDS,
    ),
    "set_value": (
        lambda t: [
            assigned(t, (slice(1, None, 2), -1), 1.5),
            assigned(t, (..., slice(None, None, -2)), t[..., :4] * 2),
            assigned(t, (0, None, slice(1, 3)), t[1, 0]),
            assigned(t, (slice(None), None, -1), t[:, :1] * 2),
            assigned(t, (slice(3, None, -1), slice(None), 0), t[0, :, 0]),
            assigned(t, (slice(None), 2, slice(2)), np.float32([1, 2])),
        ],
        CUBE,
    ),
    "set_value_bounds": (
        lambda t, a, b: [assigned(t, (slice(a, b), a), 0.5), assigned(t, slice(a, b), t[a:b] + 1)], CUBE, *BOUNDS
    ),
    "slice": (lambda t, a, b: [t[a:b], t[:, b, a:], t[1:-1, 2], t[-1, 0, 0]], CUBE, *BOUNDS),
    "strided_slice": (
        lambda t, a, b: [t[::-1], t[a:b:2, ::-2], t[1, 5:1:-3], paddle.strided_slice(t, [2], [a], [b], [a + 1])],
        CUBE, *BOUNDS,
    ),
    "layers": (Layers(), IMAGES),
    "encoder": (Encoder(), whole(5, 3, 4)),
    "activations": (activations, TABLE),
    "arithmetic": (arithmetic, ROWS, EACH),
    "shapes": (shapes, CUBE),
    "padded_pools": (padded_pools, real(1, 2, 7, 6)),
    "rounding": (
        rounding,
        np.float32([1, 7.5, -7.5, 6, 0.25, -1, 0, np.inf, 2.5]),
        np.float32([0.1, 2, 2, 0.2, 0, np.inf, -2, 3, -0.4]),
        np.int64([0, -3, 7, 2**24 + 1, 2**53 + 1, 2**63 - 1]),
    ),
    "reductions": (
        reductions,
        np.float32([[0, -0.5, 1.5, 2], [-2.5, np.nan, 3, 1], [4, 1, -1, 0.5]]),
        np.int64([[2**53 + 1, 3, 2], [-1, 4, -2], [1, 7, 9]]),
    ),
    "messages": (messages, TABLE, ROWS, IDS, whole(4, 9)),
    "counts": (counts, IDS, real(9)),
    "repeats": (repeats, TABLE, np.int64([0, 2, 1, 0, 3, 0])),
    "segments": (lambda r, i: paddle.geometric.segment_max(r, i), ROWS, np.sort(IDS) * 2),
    "squeeze": (lambda x, y: [x.squeeze(), y.squeeze([0, 1])], real(2, 1, 3), real(1, 3)),
    "classes": (lambda i: F.one_hot(i, 5), IDS),
    "index_sample": (paddle.index_sample, TABLE, whole(4, 6, 2)),
    "halves": (lambda x: x.split(2), TABLE),
}  # fmt: skip
for name in ("add", "mul", "mean", "amin", "amax"):
    PROGRAMS[f"put_along_axis_{name}"] = along(name, True), TABLE, EACH, ROWS
    PROGRAMS[f"put_along_axis_{name}_without_self"] = along(name, False), TABLE, EACH, ROWS


def record(path, program, *arrays):
    if isinstance(program, nn.Layer):
        program.eval()
        for name, weight in program.state_dict().items():
            if weight.ndim == 1:  # so that no statistic or bias is neutral
                weight.set_value(
                    rng.uniform(
                        0.5 * ("variance" in name or "weight" in name), 1, weight.shape
                    ).astype("f")
                )
    results = program(*map(paddle.to_tensor, arrays))
    results = results if isinstance(results, list) else [results]
    specs = [
        paddle.static.InputSpec([None, *a.shape[1:]][: a.ndim], a.dtype.name, f"x{k}")
        for k, a in enumerate(arrays)
    ]
    traced = program if isinstance(program, nn.Layer) else paddle.jit.not_to_static(program)
    paddle.jit.save(paddle.jit.to_static(traced, specs, full_graph=True), str(path))
    path.with_suffix(".pdiparams.info").unlink(missing_ok=True)
    np.savez_compressed(path, *arrays, *(result.numpy() for result in results))


if __name__ == "__main__":
    paddle.seed(0)
    if sys.argv[1:2] == ["--only"]:
        PROGRAMS = {name: PROGRAMS[name] for name in sys.argv[2:]}
    if len(sys.argv) == 2:
        record(Path(sys.argv[1], "resnet18"), Detector(), real(2, 3, 224, 224))
    else:
        for name, case in PROGRAMS.items():
            record(Path(__file__).with_name("paddle") / name, *case)
