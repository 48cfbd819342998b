"""What the array functions cost besides their kernels: a small call, a first call, and memory."""

import time
import tracemalloc
from functools import partial

import click
import numpy as np
import torch

import strew
from strew.checking import timing
from strew.commands import display

REPEATS = 200  # a timer costs as much as a small call

# Ours, and PyTorch's, on values, ids, ids for each element, and a table.
CALLS = {
    "take": (lambda v, i, e, t: strew.take(v, i), lambda v, i, e, t: v.index_select(0, i)),
    "gather_elements": (
        lambda v, i, e, t: strew.gather_elements(v, e),
        lambda v, i, e, t: v.gather(0, e),
    ),
    "scatter_elements": (
        lambda v, i, e, t: strew.scatter_elements(t, e, v, 0, "sum"),
        lambda v, i, e, t: t.scatter_add(0, e, v),
    ),
    "at, add": (lambda v, i, e, t: strew.at(t)[i].add(v), lambda v, i, e, t: t.index_add(0, i, v)),
    "at, add in place": (
        lambda v, i, e, t: strew.at(t)[i].add(v, out=t),
        lambda v, i, e, t: t.index_add_(0, i, v),
    ),
    "segment sum": (
        lambda v, i, e, t: strew.segment_reduce(v, i, len(t)),
        lambda v, i, e, t: t.new_zeros(t.shape).index_add_(0, i, v),
    ),
    "segment max": (
        lambda v, i, e, t: strew.segment_reduce(v, i, len(t), "max"),
        lambda v, i, e, t: t.new_zeros(t.shape).scatter_reduce_(
            0, e, v, "amax", include_self=False
        ),
    ),
    "propagate": (
        lambda v, i, e, t: strew.propagate(t, i, i),
        lambda v, i, e, t: t.new_zeros(t.shape).index_add_(0, i, t.index_select(0, i)),
    ),
    "segment argmax": (lambda v, i, e, t: strew.segment_reduce(v, i, len(t), "argmax"), None),
    "segment softmax": (lambda v, i, e, t: strew.segment_softmax(v, i, len(t)), None),
}


def arguments(count: int, *row: int, dtype: str = "float32") -> list[np.ndarray]:
    rng, size = np.random.default_rng(0), max(count // 10, 4)
    ids, values = rng.integers(size, size=count), np.ones((count, *row), dtype)
    return [values, ids, np.broadcast_to(ids, values.shape[::-1]).T, np.ones((size, *row), dtype)]


def repeated(call, args):
    for _ in range(REPEATS):
        call(*args)


def small_call(ours, theirs) -> list[str]:
    arrays = [np.ascontiguousarray(array) for array in arguments(16)]
    tensors = [torch.tensor(array) for array in arrays]
    calls = {"NumPy": (ours, arrays), "tensors": (ours, tensors), "PyTorch": (theirs, tensors)}
    seconds = timing.race({k: partial(repeated, *v) for k, v in calls.items() if v[0]}, 5, 0.03)
    times = [f"{1e6 * seconds[name] / REPEATS:.1f}" if name in seconds else "" for name in calls]
    return [*times, f"{seconds['tensors'] / seconds['PyTorch']:.1f}x" if theirs else ""]


def first_call(ours) -> str:
    """The slowest over several signatures, less the time of a later call."""
    worst = 0.0
    for shape, dtype in [
        ((100, 2, 2), "float64"),
        ((50_000, 100), "float32"),
        ((10**6,), "float16"),
    ]:
        args, times = arguments(*shape, dtype=dtype), []
        for _ in range(2):
            start = time.perf_counter()
            ours(*args)
            times.append(time.perf_counter() - start)
        worst = max(worst, times[0] - times[1])
    return f"{1000 * worst:.0f}"


def extra_memory(ours) -> str:
    """The most bytes for each id, beyond the result and as much again."""
    worst = 0.0
    for row in [(), (3,), (16,), (100,)]:
        args = arguments(300_000, *row)
        ours(*args)
        strew.release_memory()
        tracemalloc.start()
        result = ours(*args)
        worst = max(worst, (tracemalloc.get_traced_memory()[1] - 2 * result.nbytes) / len(args[1]))
        tracemalloc.stop()
    return f"{worst:.1f}"


def check_huge() -> None:
    """Positions and offsets beyond 2**31, in about 9 GB."""
    count = 2**31 + 2**20
    values, far = np.zeros(count, np.int8), np.array([count - 1, 2**31, -2])
    strew.at(values)[far].add([3, 2, 1], out=values)
    rows, ids = values.reshape(-1, 1024), np.arange(count // 1024) % 2
    found = {
        "take": strew.take(values, far).tolist() == [3, 2, 1],
        "copy": strew.scatter_elements(values, far, 9)[far].tolist() == [9, 9, 9],
        "rows": strew.segment_reduce(rows, ids)[:, [0, -2, -1]].tolist() == [[2, 0, 0], [0, 1, 3]],
        "offsets": strew.segment_reduce(values, offsets=[0, 2**31 + 1, count]).tolist() == [2, 4],
        "argmax": strew.segment_reduce(values, np.broadcast_to(0, count), 1, "argmax") == count - 1,
        "mask": strew.at(values)[values > 0].get().tolist() == [2, 1, 3],
    }
    if wrong := [name for name, is_right in found.items() if not is_right]:
        raise click.ClickException(f"wrong beyond 2**31 elements: {', '.join(wrong)}")
    display.say(f"Right on {count:,} elements: {', '.join(found)}")


@click.command()
@click.option("--huge", is_flag=True, help="Instead, check an array of more than 2**31 elements.")
def main(huge: bool) -> None:
    if huge:
        return check_huge()
    strew.take([0], [0])  # loads LLVM
    rows = [
        [name, first_call(ours), *small_call(ours, theirs), extra_memory(ours)]
        for name, (ours, theirs) in CALLS.items()
    ]
    headings = ["first call, ms", "on arrays, us", "on tensors", "PyTorch", "cost", "bytes an id"]
    display.show_table(["call", *headings], rows)


if __name__ == "__main__":
    main()
