"""Runs a model in runtimes that promise less than ONNX Runtime does."""

import numpy as np
import openvino
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

_CORE = openvino.Core()
_COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def in_openvino(model, feed):
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = _CORE.compile_model(_CORE.read_model(model.SerializeToString()), "CPU", config)
    used = {name for port in compiled.inputs for name in port.get_names()}
    results = compiled({name: array for name, array in feed.items() if name in used})
    return [results[position] for position in range(len(model.graph.output))]


def _scattered(data, places, updates, reduction):
    out = data.copy()
    if reduction in _COMBINE:
        _COMBINE[reduction].at(out, places, updates)
        return (out,)
    flat = np.ravel_multi_index(places, data.shape[: len(places)], "wrap") if updates.size else []
    assert np.unique(flat).size == np.size(flat), "an overwrite repeats an index"
    out[places] = updates
    return (out,)


def _along(indices, axis):
    places = list(np.indices(indices.shape))
    places[axis] = indices
    return tuple(places)


class ScatterND(OpRun):
    def _run(self, data, indices, updates, reduction=None):
        return _scattered(data, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


class ScatterElements(OpRun):
    def _run(self, data, indices, updates, axis=0, reduction=None):
        return _scattered(data, _along(indices, axis), updates, reduction)


class GatherElements(OpRun):
    def _run(self, data, indices, axis=0):
        return (data[_along(indices, axis)],)


class TopK(OpRun):
    """Equal keys come in a random order."""

    def _run(self, keys, k, largest=1, **_):
        shuffle = np.random.default_rng(0).permutation(keys.shape[-1])
        order = shuffle[np.argsort((-keys if largest else keys)[..., shuffle])][..., : k.item()]
        return np.take_along_axis(keys, order, -1), order


class Div(OpRun):
    def _run(self, left, right):
        return ((left.astype("f") / right.astype("f")).astype(left.dtype),)


def _in_32_bits(name, compute):
    def run(_, left, right):
        result = np.asarray(compute(left, right))
        assert result.dtype != np.int64 or (abs(result) < 2**31).all(), f"{name} overflows"
        return (result,)

    return type(name, (OpRun,), {"_run": run})


_WEAK = [ScatterND, ScatterElements, GatherElements, TopK, Div]
_WEAK += map(_in_32_bits, ("Add", "Sub", "Mul"), (np.add, np.subtract, np.multiply))


def in_weakest_runtime(model, feed):
    """It shuffles ties, divides in float32, and fails on a repeated index or beyond 32 bits."""
    assert not any(node.op_type == "Mod" for node in model.graph.node)
    return ReferenceEvaluator(model, new_ops=_WEAK).run(None, feed)
