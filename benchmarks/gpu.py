"""The array functions on a GPU, beside PyTorch in three modes and a sparse matrix product."""

import itertools
import statistics
import warnings
from collections import defaultdict
from functools import partial

import click
import torch

import strew
from strew.checking import timing
from strew.commands import display

SHAPES = [(1_000_000, 1), (10_000_000, 1), (1_000_000, 16), (1_000_000, 64), (4_000_000, 128)]
PATTERNS = ["uniform", "hubs", "sorted"]
UPDATES_PER_ROW = 10
REPEATS = 10  # calls between two waits for the device


def reduced(how, values, ids, size):
    out = values.new_zeros(size, values.shape[1])
    if how == "sum":
        return out.index_add_(0, ids, values)
    return out.scatter_reduce_(
        0, ids[:, None].expand_as(values), values, "amax", include_self=False
    )


def propagated(x, source, weight, ids, size):
    return reduced("sum", x[source] * weight[:, None], ids, size)


def deterministic(call):
    torch.use_deterministic_algorithms(True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def contenders(job, count, width, pattern, compiled):
    torch.manual_seed(0)
    size = count // UPDATES_PER_ROW
    ids = torch.randint(size, (count,))
    if pattern == "hubs":  # Zipf's law
        ids = torch.randperm(size)[(size ** torch.rand(count)).long().clamp(max=size) - 1]
    ids = ids.sort().values if pattern == "sorted" else ids
    if job == "propagate":
        x = torch.rand(size, width)
        source = torch.randint(size, (count,))
        weight = torch.rand(count)
        function, args = propagated, (x, source, weight, ids, size)
        matrix = torch.sparse_coo_tensor(
            torch.stack([ids, source]), weight, (size, size)
        ).to_sparse_csr()
        calls = {
            "Strew": partial(strew.propagate, x, source, ids, size, weight),
            "prepared": partial(
                strew.propagate, x, strew.prepare(ids, size, source=source, weight=weight)
            ),
            "CSR": lambda: matrix @ x,
        }
    else:
        values = torch.rand(count, width)
        function, args = reduced, (job, values, ids, size)
        calls = {
            "Strew": partial(strew.segment_reduce, values, ids, size, job),
            "prepared": partial(strew.segment_reduce, values, strew.prepare(ids, size), size, job),
        }
        # As many bytes as the values and the result have, half read and half written.
        read, written = torch.empty(2, (count + size) * width // 2)
        calls["copy"] = lambda: written.copy_(read)
    calls["default"] = partial(function, *args)
    calls["deterministic"] = partial(deterministic, calls["default"])
    return calls | {"compiled": partial(compiled[function], *args)}


def repeated(call, wait):
    for _ in range(REPEATS):
        call()
    wait()


@click.command()
@click.option("--device", default="cuda", help="With cpu, a trial run in Triton's interpreter.")
@click.option("--shrink", default=1, help="Divide the numbers of updates by this.")
def main(device: str, shrink: int) -> None:
    warnings.simplefilter("ignore")
    wait = partial(torch.get_device_module(device).synchronize, device)
    display.say(torch.cuda.get_device_name(device) if device != "cpu" else "No GPU: a trial run")
    compiled = {
        function: torch.compile(function, dynamic=True) for function in (reduced, propagated)
    }
    leads = defaultdict(list)
    for job, (count, width), pattern in itertools.product(
        ["sum", "max", "propagate"], SHAPES, PATTERNS
    ):
        with torch.device(device):
            calls = contenders(job, count // shrink, width, pattern, compiled)
        expected = calls["default"]()
        for name in calls.keys() - {"copy"}:
            torch.testing.assert_close(calls[name](), expected, rtol=1e-2, atol=1e-3)
        taken = timing.race(
            {k: partial(repeated, f, wait) for k, f in calls.items()}, 3, 0.01, settling_seconds=0
        )
        times = ", ".join(f"{name} {1000 * s / REPEATS:.3f}" for name, s in taken.items())
        display.say(f"{job} {count // shrink}x{width} {pattern}: {times} ms")
        leads["against deterministic PyTorch"].append(taken["deterministic"] / taken["Strew"])
        if width > 1:
            kind = "propagate" if job == "propagate" else "row reductions"
            leads[f"prepared {kind} against atomics"].append(taken["default"] / taken["prepared"])
            if pattern == "sorted" and job != "propagate":
                leads["sorted rows against a copy"].append(taken["copy"] / taken["prepared"])
    rows = [
        [name, f"{statistics.geometric_mean(found):.2f}x", f"{min(found):.2f}x"]
        for name, found in leads.items()
    ]
    display.show_table(["speed", "geometric mean", "least"], rows)


if __name__ == "__main__":
    main()
