"""Builds small ONNX models from arrays and text, and compares results."""

import importlib.util
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch
from hypothesis import note, reject
from onnx import helper

import strew
from strew.runtime import ort

# STREW_MODELS names another folder of the same layout, with a feeds.py of its own.
MODELS = Path(os.environ.get("STREW_MODELS", Path(__file__).parent / "models"))

# Where Triton's kernels run.
DEVICE = torch.device("cpu" if os.environ["TRITON_INTERPRET"] == "1" else "cuda:0")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float32"), np.dtype("float64"), np.dtype("float16"), BFLOAT16]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool), *COMPLEX]


def build(body, feed, outputs=("y",), constants=None, opset=18, static=False):
    """A model from node text. Inputs take their types from `feed`, and are dynamic unless `static`.

    `static` may also map input names to the axes that are fixed.
    """
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g () => () {{ {body} }}'
    )
    for name, array in feed.items():
        axes = range(array.ndim) if static is True else (static or {}).get(name, ())
        fixed = {axis % array.ndim for axis in axes}
        shape = [n if axis in fixed else f"{name}_{axis}" for axis, n in enumerate(array.shape)]
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    for name, value in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    types = {declared.name: declared.type for declared in model.graph.input}
    for name in outputs:
        model.graph.output.add(name=name, type=types.get(name))
    return model


def run(body, feed, threads=2, **options):
    return strew.Session(build(body, feed, **options), threads).run(None, feed)


def assert_same(actual, expected):
    """Equal types, shapes and values. NaN equals NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype == BFLOAT16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def assert_matches_ort(model, *feeds, tolerance=0.0, session=None):
    session, reference = session or strew.Session(model, 2), ort.reference(model)
    for feed in feeds:
        before = {name: array.copy() for name, array in feed.items()}
        for actual, expected in zip(session.run(None, feed), reference.run(feed), strict=True):
            if tolerance:
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
            else:
                assert_same(actual, expected)
        for name, array in feed.items():
            assert_same(array, before[name])
    return session


def unoptimized(model, feed):
    """ONNX Runtime's results without its own graph rewrites, which have faults of their own."""
    settings = ort.options(1)
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.Runner(model.SerializeToString(), settings).run(feed)


def expected_of(model, feed):
    """For a property test: skips the example if ONNX Runtime itself refuses it."""
    note(onnx.printer.to_text(model.graph))
    try:
        return unoptimized(model, feed)
    except strew.StrewError:
        reject()


def kernels(session):
    return [step for step in session.describe() if not step.startswith("ONNX Runtime")]


def small_numbers(rng, shape, dtype):
    """Values whose sums are exact in any order."""
    values = np.asarray(
        rng.integers(0 if dtype.kind in "ub" else -3, 2 if dtype.kind == "b" else 4, shape)
    )
    return np.asarray(
        values + 1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else values
    ).astype(dtype)


def model_feed(path, size="small", seed=0):
    """Inputs for one of the sample models, by name."""
    names = [value.name for value in onnx.load(path).graph.input]
    recorded = path.with_name(f"{path.name.split('.')[0]}.npz")
    if recorded.exists():
        return dict(zip(names, np.load(recorded).values(), strict=True))
    spec = importlib.util.spec_from_file_location("feeds", MODELS / "feeds.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return dict(zip(names, module.feeds(path.name, size, seed), strict=True))
