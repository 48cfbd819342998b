"""Exports PyTorch's own samples of the indexing operators, and compares them with eager PyTorch.

Run as a script, it tries every sample and prints the table of docs/exporting.md.
"""

import argparse
import collections
import logging
import warnings
from concurrent.futures import ProcessPoolExecutor

import onnx
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

import strew.torch
from strew.arrays.operands import as_array
from strew.runtime import ort

NAMES = """
    __getitem__ _segment_reduce bincount diagonal diagonal_scatter gather index_add index_copy
    index_fill index_put index_reduce index_select masked_scatter masked_select
    nn.functional.embedding_bag
    nn.functional.max_unpool1d nn.functional.max_unpool2d nn.functional.max_unpool3d put scatter
    scatter_add scatter_reduce select_scatter slice_scatter take take_along_dim
""".split()
OPERATORS = {op.full_name: op for op in op_db if op.name in NAMES}
DTYPES = [torch.float32, torch.int64, torch.float16, torch.bool]
EXPORTERS = {
    "strew": lambda *args, **kwargs: strew.torch.export(*args, verify=False, **kwargs),
    "table": lambda *args, **kwargs: torch.onnx.export(
        *args, custom_translation_table=strew.torch.translation_table(), **kwargs
    ),
    "stock": torch.onnx.export,
}
# torch.export itself fails on these if an extent of 0 or 1 is declared dynamic.
UNTRACEABLE_WHEN_SMALL = ("gather", "take_along_dim")
BATCH = 16  # samples in one export, most of whose time does not depend on the graph


class Samples(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.operators = [op for op, _ in calls]
        arguments = [((s.input, *s.args), s.kwargs) for _, s in calls]
        self.leaves, self.spec = _pytree.tree_flatten(arguments)
        self.examples = [x.clone() for x in self.leaves if isinstance(x, torch.Tensor)]
        self.least_dynamic = [
            2 if op.name in UNTRACEABLE_WHEN_SMALL else 0
            for op, own in zip(self.operators, arguments, strict=True)
            for x in _pytree.tree_leaves(own)
            if isinstance(x, torch.Tensor)
        ]
        self.leaves = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in self.leaves]

    def forward(self, tensors):
        given = iter(tensors)
        leaves = [next(given).clone() if x is torch.Tensor else x for x in self.leaves]
        arguments = _pytree.tree_unflatten(leaves, self.spec)
        return [op(*a, **k) for op, (a, k) in zip(self.operators, arguments, strict=True)]


def samples_of(name, dtype):
    op = OPERATORS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    return [(op, sample) for sample in op.sample_inputs("cpu", dtype)]


class Wrong(AssertionError):
    """The export ran, and gave another result."""


def check(calls, exporter, dynamic):
    module = Samples(calls).eval()
    tensors = module.examples
    shapes = [
        {axis: torch.export.Dim.AUTO for axis, n in enumerate(t.shape) if n >= least}
        for t, least in zip(tensors, module.least_dynamic, strict=True)
    ]
    program = EXPORTERS[exporter](
        module, (tensors,), dynamic_shapes=(shapes,) if dynamic else None, verbose=False
    )
    model = program.model_proto
    if exporter != "stock":
        onnx.checker.check_model(model, full_check=True)
    feed = {
        v.name: as_array(t.contiguous()) for v, t in zip(model.graph.input, tensors, strict=True)
    }
    results = ort.reference(model, threads=2).run(feed)
    for expected, actual in zip(module(tensors), results, strict=True):
        # Eager PyTorch rounds a float16 sum at every step.
        loose = {"rtol": 1e-2, "atol": 5e-2} if expected.dtype == torch.float16 else {}
        try:
            torch.testing.assert_close(torch.tensor(actual), expected, equal_nan=True, **loose)
        except AssertionError as error:
            raise Wrong(str(error)) from None


def outcomes(calls, exporter, dynamic):
    """ "passed", "wrong" or "failed" for each sample."""
    try:
        check(calls, exporter, dynamic)
    except Exception as error:
        if len(calls) > 1:
            return [found for call in calls for found in outcomes([call], exporter, dynamic)]
        while error.__cause__:
            error = error.__cause__
        if exporter != "stock":
            print(f"{calls[0][0].full_name} {calls[0][1].summary():.200}\n  {error!r:.300}")
        return ["wrong" if isinstance(error, Wrong) else "failed"]
    return ["passed"] * len(calls)


def _count(name, exporter, dtypes, dynamic):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    found = collections.Counter()
    for dtype in dtypes:
        calls = samples_of(name, getattr(torch, dtype))
        for start in range(0, len(calls), BATCH):
            found.update(outcomes(calls[start : start + BATCH], exporter, dynamic))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(OPERATORS))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=["strew", "table"])
    parser.add_argument("--dtypes", nargs="+", default=[str(d).split(".")[1] for d in DTYPES])
    parser.add_argument("--static", action="store_true", help="fix every dimension")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        jobs = {
            name: [
                pool.submit(_count, name, exporter, options.dtypes, not options.static)
                for exporter in options.exporters
            ]
            for name in options.names
        }
        rows = {name: [job.result() for job in row] for name, row in jobs.items()}
    rows["all"] = [
        sum(column, collections.Counter()) for column in zip(*rows.values(), strict=True)
    ]
    print(f"| operator | samples | {' | '.join(options.exporters)} |")
    print("|---" * (2 + len(options.exporters)) + "|")
    for name, row in rows.items():
        cells = (f"{c['passed']}" + f" ({c['wrong']} wrong)" * bool(c["wrong"]) for c in row)
        print(f"| `{name}` | {row[0].total()} | {' | '.join(cells)} |")
    ours = (c for e, c in zip(options.exporters, rows["all"], strict=True) if e != "stock")
    raise SystemExit(any(found["passed"] < found.total() for found in ours))


if __name__ == "__main__":
    main()
