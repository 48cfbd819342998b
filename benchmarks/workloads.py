"""The models to measure and their inputs, from a folder of .onnx files with a feeds.py."""

import re
import resource
import runpy
from pathlib import Path

import click
import numpy as np
import onnx

THREADS = 2
GRAPH_NETWORKS = ("sage", "gcn", "gat", "gin_pool")

folder_argument = click.argument(
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(__file__).parent.parent / "tests" / "models",
)


def family(path: Path) -> str:
    return path.name.split(".")[0]


def feed(path: Path, workload: str) -> dict[str, np.ndarray]:
    """`workload` is a size, such as "medium", or a size and "hubs"."""
    size, *hubs = workload.split()
    arrays = runpy.run_path(str(path.with_name("feeds.py")))["feeds"](path.name, size)
    if hubs:
        arrays[1] = with_hubs(len(arrays[0]), arrays[1].shape)
    return dict(zip((value.name for value in onnx.load(path).graph.input), arrays, strict=True))


def with_hubs(nodes: int, shape: tuple[int, ...]) -> np.ndarray:
    """Edges whose ends follow Zipf's law: the largest hub has about a tenth of them."""
    rng = np.random.default_rng(1)
    weights = 1 / np.arange(1, nodes + 1)
    return np.stack(
        [rng.choice(rng.permutation(nodes), shape[1], p=weights / weights.sum()) for _ in "st"]
    )


def added_peak(call) -> float:
    """The most MiB that two calls add to the resident memory of this process."""
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    for _ in range(2):
        call()
    highest = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(highest[1]) / 1024 - before / 2**20
