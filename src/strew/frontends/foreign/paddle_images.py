"""Paddle's operators on images, which come in either layout."""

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
    pads = [0] * rank if a["padding_algorithm"] == "VALID" else a["paddings"]
    return {
        "strides": a["strides"],
        "pads": pads * 2 if len(pads) == rank else pads[::2] + pads[1::2],
    }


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
    window = _window(a, x, size)
    if a["ceil_mode"] and "pads" in window:
        pads = window["pads"]
        for axis, (k, step, before, after) in enumerate(
            zip(size, a["strides"], pads, pads[len(size) :], strict=False), 2
        ):
            if (
                after + step > k
                and -(-((n := extent_of(x, axis) + before) + after - k) // step) * step >= n
            ):
                raise Unsupported("with a last window that lies in the padding")
    counts = {"count_include_pad": int(not a["exclusive"])} if kind == "Average" else {}
    return g(
        f"{kind}Pool",
        x,
        kernel_shape=size,
        ceil_mode=int(a["ceil_mode"]),
        **counts,
        **window,
    )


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
    ordered = g("Gather", vector(g, pads), [4, 2, 0, 5, 3, 1])
    return g("Pad", x, ordered, a["pad_value"], [2, 3, 4], mode=_PAD_MODES[a["mode"]])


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
