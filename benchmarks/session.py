"""`strew.Session` beside ONNX Runtime, OpenVINO, eager PyTorch and torch.compile."""

import statistics
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import workloads
from workloads import GRAPH_NETWORKS, THREADS

import strew
from strew.checking import comparison, timing
from strew.commands import display
from strew.runtime import ort

Feed = dict[str, np.ndarray]
Contenders = dict[str, Callable[[], list[np.ndarray]]]

PEERS = ("OpenVINO", "eager", "compiled")
GRAPHS = ("medium", "large", "medium hubs", "large hubs")

# Run in a fresh process: prints the seconds to import, the seconds to a first result, and peak KiB.
COLD_START = """
import os, sys, time, numpy
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
feed = dict(numpy.load(sys.argv[3]))
start = time.perf_counter()
if sys.argv[1] == "strew":
    from strew import Session
    imported = time.perf_counter()
    session = Session(sys.argv[2], 2)
else:
    import onnxruntime
    imported = time.perf_counter()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    session = onnxruntime.InferenceSession(sys.argv[2], options)
session.run(None, feed)
first = time.perf_counter()
session.run(None, feed)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(imported - start, first - imported, peak)
"""


def peers(path: Path, feed: Feed) -> Contenders:
    import graph_networks
    import openvino
    import torch

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    torch.compiler.reset()
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    module = graph_networks.load(path)
    tensors = list(map(torch.from_numpy, feed.values()))
    compiled = torch.compile(module)
    return {
        "OpenVINO": lambda: list(
            request.infer(feed, share_inputs=True, share_outputs=True).values()
        ),
        "eager": lambda: [module(*tensors).numpy()],
        "compiled": lambda: [compiled(*tensors).numpy()],
    }


def measure(path: Path, workload: str, with_peers: bool, rounds: int) -> dict[str, float]:
    """Milliseconds for each contender. A wrong result from Strew stops the benchmark."""
    feed = workloads.feed(path, workload)
    session, stock = strew.Session(path, THREADS), ort.reference(path, THREADS)
    contenders: Contenders = {
        "Strew": lambda: session.run(None, feed),
        "ONNX Runtime": lambda: stock.run(feed),
        **(peers(path, feed) if with_peers else {}),
    }
    expected = ort.reference(path).run(feed)
    for name, call in contenders.items():
        if found := comparison.difference(stock.output_names, expected, call()):
            if name == "Strew":
                raise click.ClickException(f"{path.name}, {workload}: {found}")
            display.say(f"{path.stem}, {workload}: {name} is timed although its {found}")
    return {name: 1000 * seconds for name, seconds in timing.race(contenders, rounds).items()}


def graph_table(paths: list[Path]) -> None:
    for workload in GRAPHS:
        rows, leads = [], defaultdict(list)
        for path in paths:
            ms = measure(path, workload, with_peers=True, rounds=3 if "large" in workload else 7)
            lead = min(ms[peer] for peer in PEERS) / ms["Strew"]
            leads[workloads.family(path)].append(lead)
            ratios = f"{ms['ONNX Runtime'] / ms['Strew']:.1f}x", f"{lead:.2f}x"
            rows.append([path.stem, workload, *(f"{value:.2f}" for value in ms.values()), *ratios])
        display.show_table(["model", "graph", *ms, "vs ORT", "vs best peer"], rows)
        mean = statistics.geometric_mean(map(min, leads.values()))
        display.say(f"{workload}: {mean:.2f}x the best peer (geometric mean)")


def other_table(paths: list[Path]) -> None:
    rows = []
    for path in paths:
        times = [
            measure(path, size, with_peers=False, rounds=7) for size in ("small", "medium", "large")
        ]
        cells = (f"{t['Strew']:.2f} ms, {t['ONNX Runtime'] / t['Strew']:.2f}x" for t in times)
        rows.append([path.stem, *cells])
    display.show_table(["Strew, and vs ORT", "small", "medium", "large"], rows)


def cold_table(paths: list[Path]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder) / "in.npz"
        for path in paths:
            for size in ("small", "medium", "large"):
                np.savez(inputs, **workloads.feed(path, size))
                rows.append([path.stem, size])
                for runtime in ("strew", "onnxruntime"):
                    command = [sys.executable, "-c", COLD_START, runtime, path, inputs]
                    imported, first, peak = map(float, subprocess.check_output(command).split())
                    rows[-1].append(f"{imported:.2f} + {first:.2f} s, {peak / 1024:.0f} MiB")
    display.show_table(["import + first result, peak", "size", "Strew", "ONNX Runtime"], rows)


@click.command()
@workloads.folder_argument
@click.option("--only", type=click.Choice(["graphs", "others", "cold"]), help="One table.")
def main(folder: Path, only: str | None) -> None:
    """Measure every model in FOLDER."""
    warnings.simplefilter("ignore")
    paths = sorted(folder.glob("*.onnx"))
    graphs = [path for path in paths if workloads.family(path) in GRAPH_NETWORKS]
    tables = {
        "graphs": (graph_table, graphs),
        "others": (other_table, paths),
        "cold": (cold_table, graphs),
    }
    for name, (table, models) in tables.items():
        if only in (None, name):
            table([path for path in models if name != "others" or path not in graphs])


if __name__ == "__main__":
    main()
