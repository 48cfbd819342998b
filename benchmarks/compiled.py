"""PyTorch Geometric's models under `torch.compile(backend="strew")`, eager PyTorch and Inductor."""

import multiprocessing
import re
import statistics
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click
import torch
from geometric import nn
from workloads import THREADS, added_peak

from strew.checking import timing
from strew.commands import display

NETWORKS = {
    "GCN": partial(nn.GCN, 64, 64, 2, 16),
    "GraphSAGE": partial(nn.GraphSAGE, 64, 64, 2, 16),
    "GIN": partial(nn.GIN, 64, 64, 2, 16),
    "GAT": partial(nn.GAT, 64, 64, 2, 16, heads=4),
    "EdgeCNN": partial(nn.EdgeCNN, 64, 64, 2, 16),
}
EDGES = [50_000, 1_000_000]


def prepared(name: str, edges: int) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    torch.compiler.reset()
    return NETWORKS[name](), torch.randn(edges // 10, 64), torch.randint(edges // 10, (2, edges))


def inference(module, *args):
    with torch.no_grad():
        return [module(*args)]


def training(module, *args):
    return torch.autograd.grad(module(*args).square().mean(), list(module.parameters()))


def seconds(name: str, edges: int, job) -> dict[str, float]:
    module, *args = prepared(name, edges)
    modules = {"eager": module} | {
        b: torch.compile(module, backend=b) for b in ("inductor", "strew")
    }
    calls = {backend: partial(job, compiled, *args) for backend, compiled in modules.items()}
    torch.testing.assert_close(calls["strew"](), calls["eager"](), rtol=1e-3, atol=1e-3)
    calls["inductor"]()
    return timing.race(calls, 3, 0.1)


def peak(name: str, backend: str) -> float:
    """The MiB that two training steps add to the process, after a compilation on a small graph."""
    module, *args = prepared(name, EDGES[-1])
    if backend != "eager":
        module = torch.compile(module, backend=backend, dynamic=True)
    training(module, args[0][:100].clone(), args[1][:, :900] % 100)
    return added_peak(partial(training, module, *args))


@click.command()
@click.option("--match", default="", help="Only the rows whose names match this pattern.")
def main(match: str) -> None:
    leads = defaultdict(list)
    for job in (inference, training):
        for edges in EDGES:
            for name in (n for n in NETWORKS if re.search(match, f"{job.__name__} {edges} {n}")):
                taken = seconds(name, edges, job)
                leads[job].append(min(taken["eager"], taken["inductor"]) / taken["strew"])
                times = ", ".join(f"{backend} {1000 * s:.1f}" for backend, s in taken.items())
                display.say(f"{job.__name__} {edges} {name}: {times} ms, {leads[job][-1]:.2f}x")
    for job, found in leads.items():
        display.say(f"{job.__name__}: geometric mean {statistics.geometric_mean(found):.2f}x")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in (n for n in NETWORKS if re.search(match, f"memory {n}")):
            eager, ours = pool.map(peak, [name] * 2, ["eager", "strew"])
            display.say(
                f"memory {name}: eager {eager:.0f}, strew {ours:.0f} MiB, {ours / eager:.2f}"
            )


if __name__ == "__main__":
    main()
