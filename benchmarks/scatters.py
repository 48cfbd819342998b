"""One scatter through `strew.Session`, for each schedule, beside PyTorch and ONNX Runtime."""

import statistics

import click
import numpy as np
import onnx
import torch
from workloads import THREADS, with_hubs

import strew
from strew.checking import comparison, timing
from strew.commands import display
from strew.runtime import ort

# (what it exercises, updates, row width, rows, ids, reduction)
CASES = [
    ("wide rows", 500_000, 64, 50_000, "uniform", "add"),
    ("wide rows", 500_000, 64, 50_000, "uniform", "max"),
    ("wide rows", 200_000, 100, 50_000, "uniform", "none"),
    ("narrow rows", 2_000_000, 3, 200_000, "uniform", "add"),
    ("narrow rows", 1_000_000, 8, 100_000, "uniform", "max"),
    ("sorted ids", 500_000, 64, 50_000, "sorted", "add"),
    ("hubs", 500_000, 64, 50_000, "hubs", "add"),
    ("one hub", 500_000, 64, 50_000, "equal", "add"),
    ("few rows", 500_000, 64, 16, "uniform", "add"),
    ("sparse update", 5_000, 64, 500_000, "uniform", "add"),
    ("one column", 10_000_000, 1, 1_000, "uniform", "add"),
    ("one column", 10_000_000, 1, 1_000_000, "uniform", "add"),
    ("one column", 10_000_000, 1, 1_000_000, "sorted", "max"),
    ("tiny", 16, 4, 8, "uniform", "add"),
]

# The width is dynamic, and the index is expanded as PyTorch's exporters do it.
MODEL = """<ir_version: 10, opset_import: ["": 18]>
g (float[n, w] x, int64[e, 1] ids, float[e, w] u) => (float[n, w] y)
{{ s = Shape(u)  i = Expand(ids, s)  y = ScatterElements<reduction = "{}">(x, i, u) }}"""


def measure(updates: int, width: int, rows: int, pattern: str, reduction: str) -> dict[str, float]:
    rng = np.random.default_rng(0)
    ids = with_hubs(rows, (2, updates))[0] if pattern == "hubs" else rng.integers(0, rows, updates)
    ids = np.sort(ids) if pattern == "sorted" else ids * (pattern != "equal")
    feed = {"x": np.ones((rows, width), "f"), "ids": ids[:, None]}
    feed["u"] = rng.integers(-9, 10, (updates, width)).astype("f")  # exact in any order
    model = onnx.parser.parse_model(MODEL.format(reduction))
    session, stock = strew.Session(model, THREADS), ort.reference(model, THREADS)
    if found := comparison.difference(["y"], stock.run(feed), session.run(None, feed)):
        raise click.ClickException(found)
    x, index, u = (torch.from_numpy(array).squeeze(1) for array in feed.values())
    spread = index[:, None].expand_as(u) if width > 1 else index
    spellings = {
        "add": [lambda: x.index_add(0, index, u), lambda: x.scatter_add(0, spread, u)],
        "max": [lambda: x.scatter_reduce(0, spread, u, "amax")],
        "none": [lambda: x.index_copy(0, index, u), lambda: x.scatter(0, spread, u)],
    }
    peers = {f"PyTorch {k}": call for k, call in enumerate(spellings[reduction])}
    ours = {"Strew": lambda: session.run(None, feed), "ONNX Runtime": lambda: stock.run(feed)}
    seconds = timing.race(ours | peers, rounds=3)
    return {**{name: seconds[name] for name in ours}, "PyTorch": min(map(seconds.get, peers))}


def main() -> None:
    torch.set_num_threads(THREADS)
    rows, leads = [], []
    for name, *case in CASES:
        seconds = measure(*case)
        leads.append(min(seconds["PyTorch"], seconds["ONNX Runtime"]) / seconds["Strew"])
        times = (f"{1000 * value:.3f}" for value in seconds.values())
        rows.append(
            [name, "{:,} x {} into {:,}, {}, {}".format(*case), *times, f"{leads[-1]:.2f}x"]
        )
    display.show_table(["case", "shape", *seconds, "vs best"], rows)
    display.say(f"Geometric mean: {statistics.geometric_mean(leads):.2f}x")


if __name__ == "__main__":
    main()
