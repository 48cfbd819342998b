"""Many calls with changing shapes, from threads and from forked workers. Memory must stay flat."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import strew

THREADS, ROUNDS = 8, 10
SESSION = strew.Session(Path(__file__).with_name("models") / "sage.dynamo.onnx")


def one_call(seed: int) -> bytes:
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 900)
    count = rng.integers(1, 9000)
    width = rng.choice([1, 3, 16, 40, 64])
    ids, x = rng.integers(size, size=(2, count)), rng.random((size, 64), "f")
    table = torch.from_numpy(x[:, :width]) if seed % 2 else x[:, :width]
    calls = [
        lambda: strew.propagate(table, *ids, reduce="mean"),
        lambda: strew.segment_softmax(strew.take(table, ids[0]), ids[1]),
        lambda: strew.at(table)[ids[0]].max(0.5),
        lambda: strew.segment_reduce(
            strew.take(table, ids[0]), strew.prepare(ids[1]), reduce="argmax"
        ),
        lambda: SESSION.run(None, dict(zip(SESSION.inputs, (x, ids), strict=True)))[0],
    ]
    return np.asarray(calls[seed % len(calls)]()).tobytes()


def checksum(seed: int) -> int:
    return hash(one_call(seed))


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=int, nargs="?", default=100_000)
    share, sizes = parser.parse_args().calls // ROUNDS, []
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, share * ROUNDS, share):
            running = pool.map(checksum, range(start, start + share))
            some = range(start, start + share, 50)
            # As a data loader's workers start, and while the threads are busy.
            with multiprocessing.get_context("fork").Pool(
                2, torch.set_num_threads, (1,)
            ) as workers:
                forked = workers.map(checksum, some)
            assert forked == list(running)[::50] == list(map(checksum, some))
            sizes.append(resident_mib())
    print("MiB after each round:", *(f"{size:.0f}" for size in sizes))
    assert sizes[-1] < 1.1 * sizes[ROUNDS // 2]


if __name__ == "__main__":
    main()
