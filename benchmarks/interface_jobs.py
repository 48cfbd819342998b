"""One job through each way into Strew, with its peers. Each gives calls by name, Strew's first.

A job imports what it needs, so that PyTorch and Paddle never share a process.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from workloads import THREADS, with_hubs

import strew
from strew.runtime import ort

WIDTH = 48
ORT_SCRIPT = """
import sys, numpy, onnxruntime
results = onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
numpy.savez(sys.argv[3], *results)
"""


def graph(edges: int) -> tuple[np.ndarray, np.ndarray]:
    """Features, and edges with hubs: eight for each node."""
    nodes = edges // 8
    x = np.random.default_rng(0).standard_normal((nodes, WIDTH), "f")
    return x, with_hubs(nodes, (2, edges))


def messages(edges: int) -> tuple[np.ndarray, np.ndarray, int]:
    x, (source, target) = graph(edges)
    return x[source], target, len(x)


def network():
    import torch
    from geometric import nn

    torch.manual_seed(0)
    make = partial(nn.ResGatedGraphConv, WIDTH, WIDTH, aggr="mean")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(make() for _ in range(3))

        def forward(self, x, edges):
            for layer in self.layers:
                x = layer(x, edges).relu()
            return x

    return Network().eval()


def tensors(*arrays):
    import torch

    torch.set_num_threads(THREADS)
    return [torch.from_numpy(array) for array in arrays]


def exported(export=None) -> onnx.ModelProto:
    import torch

    shapes = {0: torch.export.Dim.AUTO}, {1: torch.export.Dim.AUTO}
    example = tuple(tensors(*graph(400)))
    export = export or torch.onnx.export
    return export(network(), example, dynamic_shapes=shapes, verbose=False).model_proto


def feed_of(edges: int) -> dict[str, np.ndarray]:
    return dict(zip(("x", "edges"), graph(edges), strict=True))


def in_ort(model: onnx.ModelProto, edges: int):
    return partial(ort.reference(model, THREADS).run, feed_of(edges))


def command(edges: int):
    onnx.save(exported(), "model.onnx")
    np.savez("in.npz", **feed_of(edges))

    def run(*arguments):
        subprocess.run([sys.executable, *arguments, "out.npz"], check=True, capture_output=True)
        return list(np.load("out.npz").values())

    return {
        "Strew": partial(run, "-m", "strew", "run", "model.onnx", "--inputs=in.npz", "--outputs"),
        "ONNX Runtime": partial(run, "-c", ORT_SCRIPT, "model.onnx", "in.npz"),
    }


def session(edges: int):
    model = exported()
    ours = partial(strew.Session(model, THREADS).run, None, feed_of(edges))
    eager = partial(network().requires_grad_(False), *tensors(*graph(edges)))
    return {"Strew": ours, "ONNX Runtime": in_ort(model, edges), "PyTorch": lambda: [eager()]}


def optimize(edges: int):
    model = exported()
    return {"Strew": in_ort(strew.optimize(model).model, edges), "original": in_ort(model, edges)}


def export(edges: int):
    return {
        "Strew": in_ort(exported(strew.torch.export), edges),
        "stock": in_ort(exported(), edges),
    }


def array_job(name: str, convert):
    def job(edges: int):
        from array_peers import Job, peers

        values, ids, size = messages(edges)
        work = Job(name, values, ids, size, is_sorted=False)
        if name in ("take", "propagate"):
            work.values, (work.source, _) = graph(edges)
            work.weight = np.linspace(0, 1, edges, dtype="f")
        x, target = convert(work.values, ids)
        if name == "propagate":
            source, weight = convert(work.source, work.weight)
            ours = partial(strew.propagate, x, source, target, size, weight)
        elif name == "take":
            work.source, ours = None, partial(strew.take, x, target)
        elif name == "softmax":
            ours = partial(strew.segment_softmax, x, target, size)
        else:
            ours = partial(strew.segment_reduce, x, target, size, name)
        return {"Strew": ours} | {f"{peer}/{k}": f for k, (peer, f) in enumerate(peers(work))}

    return job


def in_place(edges: int):
    values, ids, size = messages(edges)
    values, ids, ours, theirs = tensors(values, ids, *np.zeros((2, size, WIDTH), "f"))
    return {
        "Strew": lambda: strew.at(ours)[ids].add(values, out=ours),
        "PyTorch": partial(theirs.index_add_, 0, ids, values),
    }


def transposed(edges: int):
    values, ids, size = messages(edges)
    rows, index = tensors(values, ids)
    return {
        "Strew": partial(strew.segment_reduce, values.T, ids, size, axis=1),
        "PyTorch": lambda: rows.new_zeros(size, WIDTH).index_add_(0, index, rows).T,
    }


def drop_in(edges: int):
    import torch
    import torch_scatter

    values, ids, size = messages(edges)
    src, index = tensors(values, ids)
    slope = torch.rand(size, WIDTH)

    def step(package):
        out = package.scatter_mean(src.requires_grad_(), index, 0, dim_size=size)
        return [out.detach(), *torch.autograd.grad(out, src, slope)]

    return {
        "Strew": partial(step, strew.torch_scatter),
        "torch_scatter": partial(step, torch_scatter),
    }


def compiled(edges: int, trains: bool):
    import torch
    from compiled import inference, training

    module, args = network(), tensors(*graph(edges))
    backends = {"Strew": "strew", "Inductor": "inductor"}
    modules = {name: torch.compile(module, backend=b) for name, b in backends.items()}
    step = training if trains else inference
    return {name: partial(step, m, *args) for name, m in (modules | {"PyTorch": module}).items()}


def paddle_program(edges: int):
    import paddle

    class Layer(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = paddle.nn.Linear(WIDTH, WIDTH)

        def forward(self, x, edges):
            rows = paddle.gather(self.linear(x), edges[0])
            return paddle.scatter(x, edges[1], rows, overwrite=False)

    layer, spec = Layer(), paddle.static.InputSpec
    layer.eval()
    inputs = [spec([None, WIDTH], "float32", "x"), spec([2, None], "int64", "edges")]
    paddle.jit.save(layer, "program", inputs)
    paddle.set_grad_enabled(False)
    eager = partial(layer, *map(paddle.to_tensor, graph(edges)))
    ours = strew.Session(Path("program.json"), THREADS)
    return {"Strew": partial(ours.run, None, feed_of(edges)), "Paddle": lambda: [eager()]}


def dask_arrays(edges: int):
    import dask.array as da
    import flox

    values, ids, size = messages(edges)
    rows = min(edges // 2, 100_000)
    values, ids = da.from_array(values, (rows, WIDTH), False), da.from_array(ids, rows, False)
    theirs, _ = flox.groupby_reduce(
        values.T, ids, func="sum", expected_groups=np.arange(size), fill_value=0
    )
    return {"Strew": strew.segment_reduce(values, ids, size).compute, "flox": theirs.T.compute}


ARRAY_FUNCTIONS = ["sum", "softmax", "propagate", "take"]
JOBS = {
    "strew run": command,
    "Session": session,
    "optimize, result": optimize,
    "export, result": export,
    **{f"NumPy, {name}": array_job(name, lambda *arrays: arrays) for name in ARRAY_FUNCTIONS},
    "NumPy, transposed": transposed,
    **{f"torch, {name}": array_job(name, tensors) for name in ARRAY_FUNCTIONS},
    "torch, in place": in_place,
    "torch_scatter": drop_in,
    "compile, inference": partial(compiled, trains=False),
    "compile, training": partial(compiled, trains=True),
    "Paddle": paddle_program,
    "Dask": dask_arrays,
}
