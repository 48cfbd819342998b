"""The models to measure and their inputs, from a folder of .onnx files with a feeds.py."""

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
