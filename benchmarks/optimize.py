"""`strew optimize` beside onnxscript, onnxslim and onnxsim: each result in stock ONNX Runtime."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import onnx
import workloads
from workloads import GRAPH_NETWORKS, THREADS

import strew
from strew.checking import comparison, timing
from strew.commands import display
from strew.runtime import ort

Optimizer = Callable[[onnx.ModelProto], onnx.ModelProto]


def optimizers(with_peers: bool) -> dict[str, Optimizer]:
    ours = {"Strew": lambda model: strew.optimize(model, verify=False).model}
    if not with_peers:
        return ours
    import onnxscript.optimizer
    import onnxsim
    import onnxslim

    return ours | {
        "onnxscript": onnxscript.optimizer.optimize,
        "onnxslim": onnxslim.slim,
        "onnxsim": lambda model: onnxsim.simplify(model)[0],
    }


def scatters(model: onnx.ModelProto) -> int:
    return sum(node.op_type.startswith("Scatter") for node in model.graph.node)


def measure(path: Path, workload: str, tools: dict[str, Optimizer], rounds: int) -> list[str]:
    feed, original = workloads.feed(path, workload), ort.reference(path, THREADS)
    expected = ort.reference(path).run(feed)
    contenders, notes = {"original": partial(original.run, feed)}, {}
    for name, optimize in tools.items():
        model, start = onnx.load(path), time.perf_counter()
        try:
            result = optimize(model)
            taken = time.perf_counter() - start
            runner = ort.reference(result, THREADS)
            found = comparison.difference(original.output_names, expected, runner.run(feed))
        except Exception as error:
            if name == "Strew":
                raise
            found = str(error)
        if found and name == "Strew":
            raise click.ClickException(f"{path.name}, {workload}: {found}")
        if not found:
            contenders[name] = partial(runner.run, feed)
            notes[name] = f" in {taken:.2f} s" if name == "Strew" else f", {scatters(result)} left"
    seconds = timing.race(contenders, rounds)
    cells = (
        f"{seconds['original'] / seconds[name]:.2f}x{notes[name]}" if name in notes else "fails"
        for name in tools
    )
    return [path.stem, workload, f"{1000 * seconds['original']:.2f}", *cells]


@click.command()
@workloads.folder_argument
@click.option("--size", default="medium", show_default=True)
@click.option("--match", default="", help="Only the models with this in their name.")
@click.option("--peers/--no-peers", default=True)
@click.option("--rounds", default=7, show_default=True)
def main(folder: Path, size: str, match: str, peers: bool, rounds: int) -> None:
    """Measure every model in FOLDER."""
    logging.disable(logging.WARNING)
    tools, rows = optimizers(peers), []
    for path in sorted(folder.glob(f"*{match}*.onnx" if match else "*.onnx")):
        has_graph = workloads.family(path) in GRAPH_NETWORKS
        for workload in [size, f"{size} hubs"] if has_graph else [size]:
            rows.append(measure(path, workload, tools, rounds))
    display.show_table(["model", "input", "original, ms", *tools], rows)


if __name__ == "__main__":
    main()
