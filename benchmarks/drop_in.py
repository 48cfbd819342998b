"""`strew.torch_scatter` beside the real package: each function, forward and backward."""

import itertools
import re
import statistics
from functools import partial

import click
import torch
import torch_scatter
from workloads import THREADS

import strew.torch_scatter
from strew.checking import timing
from strew.commands import display

SHAPES = [(100_000,), (100_000, 3), (100_000, 64), (1_000_000,), (1_000_000, 16)]
ROWS_PER_GROUP = 10


def arguments(name: str, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor, dict]:
    torch.manual_seed(0)
    size = shape[0] // ROWS_PER_GROUP
    index = torch.randint(size, shape[:1])
    src = torch.rand(size if "gather" in name else shape[0], *shape[1:]) + 0.5
    if name.endswith("csr"):
        return src, torch.searchsorted(index.sort().values, torch.arange(size + 1)), {}
    options = {} if "gather" in name else {"dim_size": size}
    return (
        (src, index.sort().values, options)
        if "coo" in name
        else (src, index, {"dim": 0, **options})
    )


def forward(function, src, index, options):
    result = function(src, index, **options)
    return result[0] if isinstance(result, tuple) else result


def step(slope, function, src, *others):
    out = forward(function, src, *others)
    return out, torch.autograd.grad(out, src, slope)[0]


def lead(name: str, shape: tuple[int, ...]) -> float:
    src, *others = arguments(name, shape)
    functions = [getattr(module, name) for module in (strew.torch_scatter, torch_scatter)]
    slope = torch.rand_like(forward(functions[0], src, *others))
    ours, theirs = (partial(step, slope, f, src.requires_grad_(), *others) for f in functions)
    for mine, other in zip(ours(), theirs(), strict=True):
        known = other.isfinite()  # the package's gradient of a deviation of 0 is NaN
        torch.testing.assert_close(mine[known], other[known], rtol=1e-2, atol=1e-3)
    seconds = timing.race({"ours": ours, "theirs": theirs}, 3, 0.03, settling_seconds=0)
    return seconds["theirs"] / seconds["ours"]


@click.command()
@click.option("--match", default="", help="Only the functions whose names match this pattern.")
def main(match: str) -> None:
    torch.set_num_threads(THREADS)
    names = [name for name in strew.torch_scatter.__all__ if re.search(match, name)]
    leads = {name: [lead(name, shape) for shape in SHAPES] for name in names}
    rows = [[name, *(f"{x:.2f}x" for x in row)] for name, row in leads.items()]
    display.show_table(["function", *("x".join(map(str, shape)) for shape in SHAPES)], rows)
    every = list(itertools.chain(*leads.values()))
    display.say(f"Geometric mean {statistics.geometric_mean(every):.2f}x, least {min(every):.2f}x")


if __name__ == "__main__":
    main()
