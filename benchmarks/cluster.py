"""A segment mean over ten times a worker's memory, on two local workers, beside flox."""

import time

import click
import dask.array as da
import flox
import numpy as np
from distributed import Client

import strew
from strew.commands import display

WORKER_BYTES = 2**30
CHUNK_BYTES = 2**25
CASES = [(16, 10_000), (16, 100_000), (1, 10_000)]  # widths and numbers of segments


def ids_of(positions: np.ndarray, size: int) -> np.ndarray:
    """Scattered, and cheap to make, so that the reduction is what is timed."""
    return np.resize(
        np.random.default_rng(positions[0]).integers(size, size=2**20, dtype="i4"), len(positions)
    )


def rows_of(ids: np.ndarray, width: int) -> np.ndarray:
    """Segment `s` has the mean `s & 7`."""
    return np.repeat((ids & 7).astype("f")[:, None], width, 1)


def inputs(width: int, size: int) -> tuple[da.Array, da.Array]:
    rows = CHUNK_BYTES // (4 * width + 4)
    count = -(-10 * WORKER_BYTES // (4 * width + 4) // rows)
    ids = da.arange(count, chunks=1).map_blocks(
        lambda k: ids_of(np.broadcast_to(k, rows), size), chunks=(rows,), dtype="i4"
    )
    return ids.map_blocks(rows_of, width, new_axis=1, chunks=(rows, width), dtype="f"), ids


def seconds_of(lazy: da.Array) -> tuple[float, np.ndarray]:
    """On a fresh cluster, so that none inherits another's memory."""
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": WORKER_BYTES}
    with Client(**options, host="127.0.0.1", dashboard_address=None):
        start = time.perf_counter()
        result = lazy.compute()
        return time.perf_counter() - start, result


@click.command()
def main() -> None:
    for width, size in CASES:
        values, ids = inputs(width, size)
        making, _ = seconds_of(values.map_blocks(lambda block: block[:1].copy(), chunks=(1, width)))
        display.say(f"{len(ids):,} x {width} into {size:,}: making the input takes {making:.1f} s")
        contenders = {"Strew": strew.segment_reduce(values, ids, size, "mean")}
        for engine in ("numpy", "numba"):
            found = flox.groupby_reduce(
                values.T, ids, func="mean", expected_groups=np.arange(size), engine=engine
            )
            contenders[f"flox with {engine}"] = found[0].T
        for name, lazy in contenders.items():
            taken, result = seconds_of(lazy)
            np.testing.assert_allclose(result[:, 0], np.arange(size) & 7, 1e-4)
            display.say(f"  {name}: {taken:.1f} s")


if __name__ == "__main__":
    main()
