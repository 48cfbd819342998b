"""Checks an exported model against eager PyTorch, on the example inputs."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree

from strew.checking import comparison
from strew.errors import InputError, MismatchError, ModelError, StrewError
from strew.ir.dtypes import Array
from strew.runtime import ort
from strew.torch.tensors import as_array

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_HALVES = (torch.float16, torch.bfloat16)
_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def run_eagerly(
    module: torch.nn.Module, inputs: Inputs, changes: Callable[[str], bool], widened: bool = False
) -> list[Any]:
    """The flattened outputs. The inputs, and the state that it `changes`, are left as they were."""

    def prepared(value: Any) -> Any:
        is_half = isinstance(value, torch.Tensor) and value.dtype in _HALVES
        return value.float() if widened and is_half else value

    state = {
        name: prepared(tensor.clone() if changes(name) else tensor)
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if widened or changes(name)
    }
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        own = _pytree.tree_map(
            lambda x: prepared(x.clone() if isinstance(x, torch.Tensor) else copy.copy(x)), inputs
        )
        try:
            outputs = torch.func.functional_call(module, state, *own)
        except Exception as error:
            raise InputError(f"eager PyTorch refuses the example inputs: {error}") from error
    leaves: list[Any] = _pytree.tree_leaves(outputs)
    return leaves


def compare(module: torch.nn.Module, program: Any) -> None:
    """Raises MismatchError, or warns if the two cannot be compared."""
    traced, graph = program.exported_program, program.model.graph
    signature = traced.graph_signature
    changed = {spec.target for spec in signature.output_specs}
    inputs: Inputs = traced.example_inputs
    taken = [s.arg for s in signature.input_specs if s.kind is InputKind.USER_INPUT]
    given = [s.arg for s in signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
    arrays = _arrays(_pytree.tree_leaves(inputs), taken)
    feed = {value.name: array for value, array in zip(graph.inputs, arrays, strict=True)}
    names = [value.name for value in graph.outputs]
    expected = _arrays(run_eagerly(module, inputs, changed.__contains__), given)
    if any(_is_random(node) for node in graph.all_nodes()):
        return _not_compared("it draws random numbers")
    try:
        actual = _run(program, feed)
    except StrewError as error:
        if ort.lacks_kernel(error) or (isinstance(error, ModelError) and _is_custom(graph)):
            return _not_compared(f"ONNX Runtime lacks one of its operators: {error}")
        raise MismatchError(f"the exported model fails on the example inputs: {error}") from error
    found = comparison.difference(names, expected, actual)
    if found and _is_as_in_float32(module, inputs, changed, given, expected, actual):
        return None
    if found:
        raise MismatchError(f"the exported model differs from eager PyTorch: {found}")
    return None


def _is_as_in_float32(
    module: torch.nn.Module,
    inputs: Inputs,
    changed: set[str],
    given: Sequence[object],
    expected: list[Array],
    actual: list[Array],
) -> bool:
    """Eager PyTorch rounds a 16-bit sum at every step, and so can be the one that is off."""
    tensors = [*_pytree.tree_leaves(inputs), *module.parameters()]
    if not any(getattr(tensor, "dtype", None) in _HALVES for tensor in tensors):
        return False
    try:
        exact = _arrays(run_eagerly(module, inputs, changed.__contains__, widened=True), given)
    except InputError:  # the module makes 16-bit tensors of its own
        return False
    with np.errstate(over="ignore"):
        rounded = [a.astype(like.dtype) for a, like in zip(exact, expected, strict=True)]
    return comparison.difference([""] * len(actual), rounded, actual) is None


def _arrays(leaves: Sequence[Any], arguments: Sequence[object]) -> list[Array]:
    """As the exported graph has them: without constants, and with complex numbers as pairs."""
    tensors = (
        torch.as_tensor(leaf)
        for leaf, argument in zip(leaves, arguments, strict=True)
        if not isinstance(argument, ConstantArgument)
    )
    real = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)
    return [as_array(tensor.contiguous()) for tensor in real]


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
