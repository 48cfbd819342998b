"""`strew.torch.export` beside `torch.onnx.export`: time to export, and speed in ONNX Runtime."""

import gc
import logging
import re
import time
import warnings
from functools import partial

import click
import torch
from torch import rand, randint, randn, randperm
from workloads import THREADS

import strew
from strew.checking import comparison, timing
from strew.commands import display
from strew.runtime import ort


def assign(x, key, value):
    y = x.clone()
    y[key] = value
    return y


def box_decode(head, grid):
    y = head.clone()
    y[..., :2] = (y[..., :2] * 2 + grid) * 8
    y[..., 2:4] = (y[..., 2:4] * 2) ** 2
    return y


def spread(ids, like):
    return ids[:, None].expand_as(like)


def rows(groups, count, width):
    return randn(groups, width), randint(groups, (count,)), randn(count, width)


def distinct(groups, count, width):
    return randn(groups, width), randperm(groups)[:count], randn(count, width)


def elements(height, width, count):
    return randn(height, width), rand(height, width).argsort()[:, :count], randn(height, count)


def pairs(size, count):
    flat = randperm(size * size)[:count]
    return randn(size, size), flat // size, flat % size, randn(count)


def cases():
    """Each has a function and its arguments, whose first axes are dynamic."""
    bag, square = torch.nn.EmbeddingBag(20_000, 64, mode="sum"), randn(1000, 1000)
    bagged = randint(20_000, (40_000,)), torch.arange(0, 40_000, 10)
    cache = randn(2, 8, 1024, 64), torch.arange(100, 116), randn(2, 8, 16, 64)
    tokens, slots = randn(2000, 256), rand(2000) < 0.3
    unpool = torch.nn.functional.max_unpool2d
    pooled = torch.nn.functional.max_pool2d(randn(4, 16, 128, 128), 2, return_indices=True)
    return {
        "mask write": (lambda x, m: assign(x, m, x[m] * 2), (square, square > 0)),
        "mask fill": (lambda x, m: assign(x, m, 0.0), (square, square > 0)),
        "row mask write": (assign, (tokens, slots, randn(int(slots.sum()), 256))),
        "masked_scatter": (
            lambda x, m, s: x.masked_scatter(m[:, None], s),
            (tokens, slots, randn(2000, 256)),
        ),
        "box decode": (box_decode, (randn(4, 3, 80, 80, 85), randn(80, 80, 2))),
        "interleave": (
            lambda x, y: assign(x, (..., slice(0, None, 2)), y),
            (square, square[:, :500]),
        ),
        "embedding bag": (bag, bagged),
        "index_add": (lambda t, i, r: t.index_add(0, i, r), rows(5000, 50_000, 64)),
        "scatter_add, rows": (
            lambda t, i, r: t.scatter_add(0, spread(i, r), r),
            rows(5000, 50_000, 64),
        ),
        "scatter_add, narrow": (
            lambda t, i, r: t.scatter_add(0, spread(i, r), r),
            rows(5000, 50_000, 3),
        ),
        "amax, rows": (
            lambda t, i, r: t.scatter_reduce(0, spread(i, r), r, "amax"),
            rows(5000, 50_000, 64),
        ),
        "amax, elements": (
            lambda x, i, s: x.scatter_reduce(1, i, s, "amax"),
            elements(500, 1000, 200),
        ),
        "scatter": (lambda x, i, s: x.scatter(1, i, s), elements(500, 1000, 200)),
        "scatter, value": (lambda x, i: x.scatter(1, i, 1.0), elements(500, 1000, 200)[:2]),
        "index_put, rows": (assign, distinct(20_000, 10_000, 64)),
        "index_put, pairs": (lambda x, i, j, v: assign(x, (i, j), v), pairs(1000, 100_000)),
        "index_copy, cache": (lambda c, i, k: c.index_copy(2, i, k), cache),
        "index_fill": (lambda t, i: t.index_fill(0, i, 0.0), distinct(20_000, 5000, 64)[:2]),
        "max_unpool2d": (lambda x, i: unpool(x, i, 2), pooled),
        "gather": (lambda x, i: x.gather(1, i), elements(500, 1000, 200)[:2]),
        "index, rows": (lambda t, i: t[i], rows(5000, 50_000, 64)[:2]),
        "index, columns": (lambda x, i: x[:, i], (square, randint(1000, (300,)))),
        "index, pairs": (lambda x, i, j: x[i, j], pairs(1000, 100_000)[:3]),
        "index, mask": (lambda x, m: x[m], (square, square > 0)),
        "take": (lambda x, i: x.take(i), (square, randint(10**6, (100_000,)))),
        "diagonal": (lambda x: x.diagonal(dim1=1, dim2=2), (randn(64, 128, 128),)),
    }


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def measure(function, args) -> list[str]:
    module, expected = Function(function).eval(), [function(*args).detach().numpy()]
    shapes = (tuple({0: torch.export.Dim.AUTO} for _ in args),)
    exporters = {"stock": torch.onnx.export, "Strew": partial(strew.torch.export, verify=False)}
    runs, exporting, fault = {}, {name: [] for name in exporters}, None
    for name, export in [*exporters.items()] * 3:
        gc.collect()  # or a full collection, which takes as long as an export, hits either side
        start = time.perf_counter()
        try:
            model = export(module, args, dynamic_shapes=shapes, verbose=False).model_proto
            exporting[name].append(time.perf_counter() - start)
            feed = {
                v.name: a.contiguous().numpy() for v, a in zip(model.graph.input, args, strict=True)
            }
            run = partial(ort.reference(model, THREADS).run, feed)
            found = any(comparison.difference([""], expected, run()) for _ in range(3)) and "wrong"
        except Exception:
            if name == "Strew":
                raise
            found = "fails"
        if found and name == "Strew":
            raise click.ClickException("the export differs from eager PyTorch")
        fault, runs[name] = found or fault, None if found else run
    seconds = timing.race({"Strew": runs["Strew"]} if fault else runs, 9, 0.08)
    ours = f"{1000 * seconds['Strew']:.3f}"
    if fault:
        return [ours, fault, "", ""]
    export_ratio = min(exporting["Strew"]) / min(exporting["stock"])
    speed = seconds["stock"] / seconds["Strew"]
    return [ours, f"{1000 * seconds['stock']:.3f}", f"{speed:.2f}x", f"{export_ratio:.2f}x"]


@click.command()
@click.option("--match", default="", help="Only the cases whose names match this pattern.")
def main(match: str) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    table = [[name, *measure(*case)] for name, case in cases().items() if re.search(match, name)]
    display.show_table(["case", "Strew, ms", "stock, ms", "speed", "time to export"], table)


if __name__ == "__main__":
    main()
