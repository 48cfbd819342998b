"""The array functions beside their fastest correct peer, over a grid of jobs. Draws the chart."""

import itertools
import math
import re
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import click
import matplotlib.pyplot as plt
import numpy as np
import torch
from array_peers import Job, peers
from workloads import THREADS, with_hubs

import strew
from strew.arrays.operands import as_array
from strew.checking import timing
from strew.commands import display

REDUCING = ["sum", "mean", "max", "argmax", "softmax", "replace"]
GATHERS = ["take", "gather_elements", "gather_nd"]
JOBS = [*REDUCING, "propagate", "prepared", *GATHERS]
WIDTHS = [1, 3, 16, 100, 256]
COUNTS = [1_000, 10_000, 100_000, 1_000_000, 10_000_000]
PATTERNS = ["uniform", "hubs", "sorted", "equal"]
SAMPLED_TYPES = ["float64", "float16", "bfloat16", "int64"]
# Some peers store five tensors of this size.
MAX_ELEMENTS = {"propagate": 256_000_000, "prepared": 256_000_000} | dict.fromkeys(
    REDUCING + GATHERS, 100_000_000
)


class Cell(NamedTuple):
    job: str
    width: int
    count: int
    pattern: str
    dtype: str = "float32"
    per_segment: int = 10

    def __str__(self) -> str:
        shape = f"{self.count}x{self.width} into {self.count // self.per_segment}"
        return f"{self.job} {shape} {self.pattern} {self.dtype}"


def grid(is_full: bool) -> list[Cell]:
    """Unless it is full, each job and shape takes one pattern, and the patterns take turns."""
    cells = []
    for (j, job), (w, width), (c, count) in itertools.product(
        *map(enumerate, (JOBS, WIDTHS, COUNTS))
    ):
        if width * count <= MAX_ELEMENTS[job]:
            patterns = PATTERNS if is_full else [PATTERNS[(j + w + c) % len(PATTERNS)]]
            cells += [Cell(job, width, count, pattern) for pattern in patterns]
    for job, dtype, width in itertools.product(["sum", "max", "take"], SAMPLED_TYPES, [1, 100]):
        cells.append(Cell(job, width, 100_000, "uniform", dtype))
    for job, per_segment, width in itertools.product(REDUCING, [1, 4, 1000], [1, 16]):
        cells.append(Cell(job, width, 1_000_000, "uniform", per_segment=per_segment))
    return cells


def job_for(cell: Cell) -> Job:
    rng, size = np.random.default_rng(0), cell.count // cell.per_segment
    row = (cell.width,) if cell.width > 1 else ()
    shape = (cell.count, *row) if cell.job == "gather_elements" else (cell.count,)
    if cell.pattern == "hubs":
        ids = with_hubs(size, (2, math.prod(shape)))[0].reshape(shape)
    else:
        ids = rng.integers(size, size=shape) * (cell.pattern != "equal")
    ids = np.sort(ids, 0) if cell.pattern == "sorted" else ids
    values = rng.standard_normal((cell.count if cell.job in REDUCING else size, *row), "f")
    values = (values * (100 if cell.dtype == "int64" else 1)).astype(cell.dtype)
    job = Job(cell.job, values, ids, size, cell.pattern in ("sorted", "equal"))
    if cell.job in ("propagate", "prepared"):
        job.source = rng.integers(size, size=cell.count)
        job.weight = rng.random(cell.count, "f")
    job.ids = ids[:, None] if cell.job == "gather_nd" else ids
    return job


def ours(job: Job):
    v, ids, size = job.values, job.ids, job.size
    if job.name == "prepared":
        graph = strew.prepare(ids, size, source=job.source, weight=job.weight)
        return lambda: strew.propagate(v, graph)
    if job.name == "propagate":
        return lambda: strew.propagate(v, job.source, ids, size, job.weight)
    if job.name in GATHERS:
        gather = getattr(strew, job.name)
        return lambda: gather(v, ids)
    if job.name == "softmax":
        return lambda: strew.segment_softmax(v, ids, size)
    return lambda: strew.segment_reduce(v, ids, size, job.name)


def agree(job: Job, expected: np.ndarray, result: object) -> bool:
    """On a sample of rows. Peers differ in what they give for an empty segment."""
    rows = np.arange(0, len(job.ids), len(job.ids) // 1000)
    rows = rows if job.name in ("softmax", *GATHERS) else np.unique(job.ids[rows])
    want, got = (as_array(array)[rows].astype("d") for array in (expected, result))
    if job.name in ("max", "argmax", "replace", *GATHERS):
        return np.array_equal(want, got)
    tolerance = 0.05 if job.values.itemsize == 2 else 0.01
    return np.allclose(got, want, tolerance, tolerance * np.abs(want).mean())


def measure(cell: Cell) -> tuple[float, str, float, float]:
    """Our seconds, the best peer, its seconds, and those of copying the bytes that must move."""
    job = job_for(cell)
    mine, trials = ours(job), []
    expected = mine()
    for name, call in peers(job):
        if agree(job, expected, call()):
            start = time.perf_counter()
            call()
            trials.append((time.perf_counter() - start, name, call))
    if not trials:
        raise click.ClickException(f"{cell}: no peer gives our result")
    # A single call tells the hopeless apart. The others race.
    limit = 2 * min(trial[0] for trial in trials) + 2e-4
    racers = {f"{name}/{k}": call for k, (taken, name, call) in enumerate(trials) if taken < limit}
    arrays = (job.values, job.ids, job.source, job.weight, expected)
    moved = sum(array.nbytes for array in arrays if array is not None)
    read, written = torch.ones(2, moved // 8)
    contenders = {"Strew": mine, "copy": lambda: written.copy_(read), **racers}
    seconds = timing.race(contenders, rounds=3, turn_seconds=0.02, settling_seconds=0.015)
    best = min(racers, key=seconds.get)
    return seconds["Strew"], best.split("/")[0], seconds[best], seconds["copy"]


def summarize(leads: dict[Cell, float]) -> None:
    groups = defaultdict(list)
    for cell in leads:
        groups[cell.job].append(cell)
        groups["scatters and segments"] += [cell] * (cell.job in REDUCING)
        groups["propagate, 1M edges"] += [cell] * (cell.job == "propagate" and cell.count == 10**6)
        groups["gathers"] += [cell] * (cell.job in GATHERS)
    rows = []
    for name, cells in groups.items():
        if large := [cell for cell in cells if cell.width * cell.count >= 10_000]:
            mean = statistics.geometric_mean(map(leads.get, cells))
            worst = min(large, key=leads.get)
            slow = sum(leads[cell] < 0.9 for cell in large)
            rows.append(
                [name, str(len(cells)), f"{mean:.2f}x", str(slow), f"{leads[worst]:.2f}x, {worst}"]
            )
    display.show_table(
        ["job", "cells", "mean lead", "under 0.9x", "worst from 10,000 elements"], rows
    )


def draw(leads: dict[Cell, float], path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    jobs = [job for job in JOBS if any(cell.job == job for cell in leads)]
    for row, job in enumerate(jobs):
        own = [lead for cell, lead in leads.items() if cell.job == job]
        mean = statistics.geometric_mean(own)
        axes.plot(own, [row] * len(own), "o", color="tab:blue", alpha=0.3, markeredgewidth=0)
        axes.plot(mean, row, "|", color="black", markersize=16, markeredgewidth=2)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(jobs)), jobs)
    axes.invert_yaxis()
    axes.set_xlabel("Speed against each cell's fastest peer (bar: geometric mean)")
    figure.savefig(path, metadata={"Date": None})


@click.command()
@click.option("--match", default="", help="Only the cells whose names match this pattern.")
@click.option("--full", is_flag=True, help="Every pattern of ids for every shape.")
@click.option("--chart", type=click.Path(path_type=Path), help="Where to draw the chart.")
def main(match: str, full: bool, chart: Path | None) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    strew.set_num_threads(THREADS)
    leads = {}
    display.say(f"{'cell':56}{'Strew, ms':>10}{'peer, ms':>10}{'lead':>8}{'vs copy':>9}  peer")
    for cell in (cell for cell in grid(full) if re.search(match, str(cell))):
        mine, peer, theirs, copy = measure(cell)
        leads[cell] = theirs / mine
        times = f"{1000 * mine:10.3f}{1000 * theirs:10.3f}{leads[cell]:7.2f}x{copy / mine:8.2f}x"
        display.say(f"{cell!s:56}{times}  {peer}")
    summarize(leads)
    if chart:
        draw(leads, chart)


if __name__ == "__main__":
    main()
