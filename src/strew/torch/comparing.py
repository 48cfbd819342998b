"""Checks an exported model against eager PyTorch, on the example inputs."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree

from strew.arrays.operands import as_array
from strew.checking import comparison
from strew.errors import InputError, MismatchError, ModelError, StrewError
from strew.ir import dtypes
from strew.ir.dtypes import Array
from strew.runtime import ort
from strew.torch import eager

_NOISE_MARGIN = 4
_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def compare(module: torch.nn.Module, program: Any) -> None:
    """Raises MismatchError, or warns if the two cannot be compared."""
    traced, graph = program.exported_program, program.model.graph
    signature = traced.graph_signature
    changed = {spec.target for spec in signature.output_specs}
    inputs: eager.Inputs = traced.example_inputs
    taken = [s.arg for s in signature.input_specs if s.kind is InputKind.USER_INPUT]
    given = [s.arg for s in signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
    arrays = _arrays(_pytree.tree_leaves(inputs), taken)
    feed = {value.name: array for value, array in zip(graph.inputs, arrays, strict=True)}
    names = [value.name for value in graph.outputs]

    def reference(widened: bool = False) -> list[Array]:
        return _arrays(eager.run(module, inputs, changed.__contains__, widened), given)

    expected = reference()
    if any(_is_random(node) for node in graph.all_nodes()):
        return _not_compared("it draws random numbers")
    try:
        actual = _run(program, feed)
    except StrewError as error:
        if ort.lacks_kernel(error) or (isinstance(error, ModelError) and _is_custom(graph)):
            return _not_compared(f"ONNX Runtime lacks one of its operators: {error}")
        raise MismatchError(f"the exported model fails on the example inputs: {error}") from error
    if found := _difference(names, expected, actual, reference):
        cause = "indices that tie in a sort, " * any(n.op_type == "TopK" for n in graph.all_nodes())
        raise MismatchError(
            f"the exported model differs from eager PyTorch: {found}. If the cause is harmless, "
            f"such as {cause}a module in training mode or rounding, pass verify=False"
        )
    return None


def _difference(
    names: list[Any],
    expected: list[Array],
    actual: list[Array],
    reference: Callable[..., list[Array]],
) -> str | None:
    """Eager PyTorch can be the one that is off, so it gets two more runs before an alarm."""
    if not comparison.difference(names, expected, actual):
        return None
    with eager.on_one_thread():  # on several, any of the writes to one place may win
        exact = expected = reference()
        with contextlib.suppress(InputError):  # the module may make narrow tensors of its own
            exact = reference(widened=True)
    for name, want, got, truth in zip(names, expected, actual, exact, strict=True):
        found = comparison.difference([name], [want], [got])
        if found and not _is_rounding(want, got, truth):
            return found
    return None


def _is_rounding(expected: Array, actual: Array, exact: Array) -> bool:
    """Whether the export is about as near to the exact result as eager PyTorch is."""
    if dtypes.kind(actual.dtype) != "float" or actual.dtype != expected.dtype:
        return False
    if not actual.shape == expected.shape == exact.shape:
        return False
    with np.errstate(all="ignore"):
        # The exporter rounds Python's numbers to float32, even in a float64 model.
        dtype = dtypes.FLOAT32 if actual.dtype == dtypes.FLOAT64 else actual.dtype
        if not comparison.difference([""], [exact.astype(dtype)], [actual.astype(dtype)]):
            return True
        noise = np.abs(expected.astype(np.float64) - exact)
        margin = _NOISE_MARGIN * noise[np.isfinite(noise)].max(initial=0)
        return np.allclose(actual.astype(np.float64), exact, 0, margin, equal_nan=True)


def _arrays(leaves: Sequence[Any], arguments: Sequence[object]) -> list[Array]:
    """As the exported graph has them: without constants, and with complex numbers as pairs."""
    tensors = (
        torch.as_tensor(leaf)
        for leaf, argument in zip(leaves, arguments, strict=True)
        if not isinstance(argument, ConstantArgument)
    )
    real = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)
    return [as_array(tensor.cpu().contiguous()) for tensor in real]


def _run(program: Any, feed: dict[str, Array]) -> list[Array]:
    runners = []

    def start(model: str | bytes) -> None:  # a path, if the model is too large for one message
        runners.append(ort.Runner(Path(model) if isinstance(model, str) else model, ort.options(1)))

    try:
        program.initialize_inference_session(start)
        return runners.pop().run(feed)
    finally:
        if program._tempdir is not None:
            program.release()


def _is_random(node: Any) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        training = node.inputs[2].const_value
        return training is None or bool(training.numpy())
    return node.op_type in _RANDOM


def _is_custom(graph: Any) -> bool:
    return any(node.domain for node in graph.all_nodes())


def _not_compared(reason: str) -> None:
    warnings.warn(f"the exported model was not compared with PyTorch: {reason}", stacklevel=4)
