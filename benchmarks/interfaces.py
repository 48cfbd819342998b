"""Every way into Strew beside its fastest peer: on small input, usual input, and ten times that."""

import contextlib
import logging
import multiprocessing
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np
from interface_jobs import JOBS
from workloads import THREADS, added_peak

import strew
from strew.checking import timing
from strew.commands import display

EDGES = [200, 100_000, 1_000_000]


def arrays(result) -> list[np.ndarray]:
    return [np.array(part) for part in (result if isinstance(result, list | tuple) else [result])]


def measure(job: str, edges: int) -> tuple[float, str, float, float]:
    """Our seconds, the fastest peer, its seconds, and the MiB that our calls add."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    strew.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        calls = JOBS[job](edges)
        ours, trials = arrays(calls["Strew"]()), {}
        strew.release_memory()
        memory = added_peak(calls["Strew"])
        for name in list(calls)[1:]:
            for mine, theirs in zip(ours, arrays(calls[name]()), strict=True):
                typical = np.abs(theirs).mean()
                np.testing.assert_allclose(mine, theirs, 0.01, 0.01 * typical, err_msg=name)
            start = time.perf_counter()
            calls[name]()
            trials[name] = time.perf_counter() - start
        # A single call tells the hopeless apart. The others race.
        peers = [name for name, taken in trials.items() if taken < 2 * min(trials.values()) + 2e-3]
        seconds = timing.race({name: calls[name] for name in ("Strew", *peers)}, 3, 0.1)
    best = min(peers, key=seconds.get)
    return seconds["Strew"], best.split("/")[0], seconds[best], memory


@click.command()
@click.option("--match", default="", help="Only the cells whose job and size match this pattern.")
def main(match: str) -> None:
    display.say(
        f"{'job':20}{'edges':>10}{'Strew, ms':>11}{'peer, ms':>11}{'lead':>8}{'MiB':>6}  peer"
    )
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for job, edges in ((j, n) for j in JOBS for n in EDGES if re.search(match, f"{j} {n}")):
            ours, peer, theirs, memory = pool.submit(measure, job, edges).result()
            times = f"{1000 * ours:11.3f}{1000 * theirs:11.3f}{theirs / ours:7.2f}x"
            display.say(f"{job:20}{edges:10,}{times}{memory:6.0f}  {peer}")


if __name__ == "__main__":
    main()
