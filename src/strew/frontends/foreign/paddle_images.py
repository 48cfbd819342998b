"""Paddle's operators on images, which come in either layout."""

import functools
import operator
from typing import Any

import numpy as np
from onnx_ir import Value

from strew.frontends.foreign import layers
from strew.frontends.foreign.graph import (
    Attributes,
    Converter,
    Graph,
    Unsupported,
    extent_of,
    fixed,
    rank_of,
)
from strew.frontends.foreign.layers import as_list
from strew.frontends.foreign.paddle_indexing import Numbers, vector
from strew.ir.dtypes import INT64

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _window(a: Attributes, x: Value, kernel: list[int]) -> Attributes:
    """The strides and the padding of a convolution or a pool."""
    rank, axes = len(kernel), list(enumerate(zip(kernel, a["strides"], strict=True), 2))
    if a["padding_algorithm"] == "SAME":
        if all(size >= stride for _, (size, stride) in axes):
            return {"strides": a["strides"], "auto_pad": "SAME_UPPER"}
        # ONNX Runtime would pad by a negative amount.
        sums = [
            k > 1 and max(k - 1 - (extent_of(x, axis) - 1) % step, 0) for axis, (k, step) in axes
        ]
        return {
            "strides": a["strides"],
            "pads": [n // 2 for n in sums] + [n - n // 2 for n in sums],
        }
    return {"strides": a["strides"], "pads": _pads(a, rank)}


def _pads(a: Attributes, rank: int) -> list[int]:
    """In ONNX's order."""
    pads: list[int] = [0] * rank if a["padding_algorithm"] == "VALID" else a["paddings"]
    return pads * 2 if len(pads) == rank else pads[::2] + pads[1::2]


def _spatial(layer: Converter) -> Converter:
    def convert(g: Graph, a: Attributes, x: Value, *others: Any) -> Any:
        is_last = a.get("data_format", "").endswith("C") and rank_of(x) > 2
        return layers.channels_first(g, x, is_last, lambda first: layer(g, a, first, *others))

    return convert


def _conv(g: Graph, a: Attributes, x: Value, weight: Value) -> Any:
    window = _window(a, x, [extent_of(weight, axis) for axis in range(2, rank_of(x))])
    dilations = {} if a["padding_algorithm"] == "SAME" else {"dilations": a["dilations"]}
    return g("Conv", x, weight, group=a["groups"], **dilations, **window)


def _conv_transpose(g: Graph, a: Attributes, x: Value, weight: Value, size: Numbers) -> Any:
    if as_list(size) or a["padding_algorithm"] == "SAME":
        raise Unsupported("with output_size or SAME padding")
    extra = {"output_padding": a["output_padding"]} if a["output_padding"] else {}
    return g(
        "ConvTranspose",
        x,
        weight,
        group=a["groups"],
        dilations=a["dilations"],
        **_window(a, x, [1, 1]),
        **extra,
    )


def _pool(g: Graph, a: Attributes, x: Value, kernel: Numbers | None = None) -> Any:
    size = a["kernel_size"] if kernel is None else as_list(kernel)
    kind = "Max" if a["pooling_type"] == "max" else "Average"
    if a["global_pooling"] or a["adaptive"]:
        return layers.adaptive_pool(g, kind, x, [1] if a["global_pooling"] else size)
    if not _is_plain_pool(a, size, is_inclusive := kind == "Average" and not a["exclusive"]):
        return _padded_pool(g, a, kind, x, size)
    window = _window(a, x, size)
    counts = {"count_include_pad": int(is_inclusive)} if kind == "Average" else {}
    ceil_mode = int(a["ceil_mode"] and "pads" in window)
    return g(f"{kind}Pool", x, kernel_shape=size, ceil_mode=ceil_mode, **counts, **window)


def _is_plain_pool(a: Attributes, size: list[int], is_inclusive: bool) -> bool:
    """Whether ONNX's pool has the same windows and divisors, for an input of any size."""
    if a["padding_algorithm"] == "SAME":
        return not is_inclusive and all(map(operator.ge, size, a["strides"]))
    pads = _pads(a, len(size))
    return all(
        max(before, after) < k
        and not (is_inclusive and before != after)
        and not (a["ceil_mode"] and after + step > k)
        for k, step, before, after in zip(size, a["strides"], pads, pads[len(size) :], strict=False)
    )


def _padded_pool(g: Graph, a: Attributes, kind: str, x: Value, size: list[int]) -> Any:
    """Pads the input to whole windows, and then corrects each average's divisor."""
    rank, steps, extents = len(size), a["strides"], g("Shape", x, start=2)
    if a["padding_algorithm"] == "SAME":
        last = g("Add", g("Mod", g("Sub", extents, [1]), steps), [1])
        both = g("Max", g("Sub", size, last), [0])
        before = g("Div", both, [2])
    else:
        pads = _pads(a, rank)
        before, both = g.constant(pads[:rank], INT64), g("Add", pads[:rank], pads[rank:])
    slack = [k - a["ceil_mode"] * (step - 1) for k, step in zip(size, steps, strict=True)]
    reach = g("Mul", g("Div", g("Sub", g("Add", extents, both), slack), steps), steps)
    after = g("Max", g("Sub", g("Add", reach, size), g("Add", extents, before)), [0])
    fill = 0 if kind == "Average" else np.finfo(np.float32).min  # where Paddle's maximum starts
    padded = g("Pad", x, g("Concat", [0, 0], before, [0, 0], after, axis=0), fill)
    pooled = g(f"{kind}Pool", padded, kernel_shape=size, strides=steps)
    if kind == "Max":
        return pooled
    shares = []
    for axis, (k, step) in enumerate(zip(size, steps, strict=True)):
        n, pad, end = (g("Gather", v, g.constant(axis, INT64)) for v in (extents, before, reach))
        zero, one, k_, step_ = (g.constant(number, INT64) for number in (0, 1, k, step))
        starts = g("Sub", g("Range", zero, g("Add", end, one), step_), pad)
        # Paddle counts as much padding after the input as before it, however much there is.
        stops = g("Min", g("Add", starts, k_), n if a["exclusive"] else g("Add", n, pad))
        counts = g("Sub", stops, g("Max", starts, zero) if a["exclusive"] else starts)
        shares.append(layers.per_channel(g, g("Div", g.cast(counts), k), rank, axis))
    return g("Div", pooled, functools.reduce(functools.partial(g, "Mul"), shares))


def _batch_norm(
    g: Graph,
    a: Attributes,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
) -> Any:
    if not (a["use_global_stats"] or (a["is_test"] and not a["trainable_statistics"])):
        raise Unsupported("in training mode")
    scale, bias = (v or g("Expand", k, g("Shape", mean)) for v, k in ((scale, 1), (bias, 0)))
    return g("BatchNormalization", x, scale, bias, mean, variance, epsilon=a["epsilon"])


def _prelu(g: Graph, a: Attributes, x: Value, slope: Value) -> Any:
    return g(
        "PRelu", x, layers.per_channel(g, slope, rank_of(x)) if a["mode"] == "channel" else slope
    )


def _pad3d(g: Graph, a: Attributes, x: Value, pads: Numbers) -> Any:
    """Paddle has a pair for each axis, from the last one."""
    # For every axis, since ONNX Runtime mistakes Pad's `axes` when it moves a Transpose.
    ordered = g("Gather", g("Concat", vector(g, pads), [0], axis=0), [6, 6, 4, 2, 0, 6, 6, 5, 3, 1])
    return g("Pad", x, ordered, a["pad_value"], mode=_PAD_MODES[a["mode"]])


def _resize(
    g: Graph,
    a: Attributes,
    x: Value,
    size: Value | None,
    sizes: Numbers | None,
    scale: Value | None,
) -> Any:
    is_nearest = a["interp_method"] == "nearest"
    mode = "asymmetric" if is_nearest or a["align_mode"] else "pytorch_half_pixel"
    mode = "align_corners" if a["align_corners"] else mode
    fixed_size = a["out_h"] > 0 and not a["scale"] and g.constant([a["out_h"], a["out_w"]])
    if given := sizes or size or fixed_size:
        return layers.resize(g, x, vector(g, given), is_nearest, mode)
    factors = a["scale"] if scale is None else np.resize(fixed(scale), 2)
    return layers.resize(g, x, None, is_nearest, mode, factors)


SPATIAL: dict[str, Converter] = {
    **dict.fromkeys(["conv2d", "conv3d", "depthwise_conv2d"], _spatial(_conv)),
    **dict.fromkeys(["conv2d_transpose", "depthwise_conv2d_transpose"], _spatial(_conv_transpose)),
    **dict.fromkeys(["pool2d", "pool3d"], _spatial(_pool)),
    **dict.fromkeys(["nearest_interp", "bilinear_interp"], _spatial(_resize)),
    "batch_norm": _spatial(_batch_norm),
    "group_norm": _spatial(
        lambda g, a, x, scale, bias: layers.affine(
            g, layers.group_norm(g, x, a["groups"], a["epsilon"]), scale, bias, rank_of(x)
        )
    ),
    "pad3d": _spatial(_pad3d),
    "pixel_shuffle": _spatial(
        lambda g, a, x: g("DepthToSpace", x, blocksize=a["upscale_factor"], mode="CRD")
    ),
    "prelu": _spatial(_prelu),
}
