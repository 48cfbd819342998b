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
from strew.torch import eager, holdings
from strew.torch.state import State

_NOISE_MARGIN = 4
_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def compare(module: torch.nn.Module, program: Any, state: State) -> None:
    """Raises MismatchError, or warns if the two cannot be compared."""
    graph = program.model.graph
    reference = _Reference(module, program, state)
    expected = reference()
    if any(_is_random(node) for node in graph.all_nodes()):
        return _not_compared("it draws random numbers")
    try:
        actual = _run(program, state, [reference.feed(call) for call in range(len(expected))])
    except StrewError as error:
        if ort.lacks_kernel(error) or (isinstance(error, ModelError) and _is_custom(graph)):
            return _not_compared(f"ONNX Runtime lacks one of its operators: {error}")
        raise MismatchError(f"the exported model fails on the example inputs: {error}") from error
    names = [value.name for value in graph.outputs]
    if found := _difference(names, expected[0], actual[0], lambda wide: reference(wide)[0]):
        cause = "indices that tie in a sort, " * any(n.op_type == "TopK" for n in graph.all_nodes())
        raise MismatchError(
            f"the exported model differs from eager PyTorch: {found}. If the cause is harmless, "
            f"such as {cause}a module in training mode or rounding, pass verify=False"
        )
    if expected[1:] and (
        found := _difference(names, expected[1], actual[1], lambda wide: reference(wide)[-1])
    ):
        lost = ", ".join(map(repr, reference.not_carried))
        raise MismatchError(
            f"on a second call, the exported model differs from eager PyTorch: {found}"
            + f". A call changes {lost}, which the file does not carry. State must be a tensor "
            "that the module holds before its first call" * bool(lost)
        )
    held = holdings.tensors(module)  # of these, the trace shows that no result depends on them
    if unseen := [name for name in reference.not_carried if name not in held]:
        warnings.warn(
            f"a call changes {', '.join(map(repr, unseen))}, which the file does not carry. Two "
            "calls agree with PyTorch. If a later one depends on it, keep it in a buffer",
            stacklevel=3,
        )
    return None


class _Reference:
    """The graph's outputs by eager PyTorch: of one call, and of a second if the module changed."""

    def __init__(self, module: torch.nn.Module, program: Any, state: State) -> None:
        self._module, self._state, self._graph = module, state, program.model.graph
        signature = program.exported_program.graph_signature
        self._taken = [s.arg for s in signature.input_specs if s.kind is InputKind.USER_INPUT]
        self._given = [s.arg for s in signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
        self._example: eager.Inputs = program.exported_program.example_inputs
        self.not_carried: list[str] = []

    def __call__(self, widened: bool = False) -> list[list[Array]]:
        carried = {update.name for update in self._state.updates}
        with eager.calling(self._module, widened) as call:
            first = call(self._inputs(0))
            results = [self._outputs(first)]
            self.not_carried = [name for name in first.changed if name not in carried]
            if first.changed:
                with contextlib.suppress(InputError):  # a cache may be full after one call
                    results.append(self._outputs(call(self._inputs(1))))
        return results

    def feed(self, call: int) -> dict[str, Array]:
        return self._by_name(_pytree.tree_leaves(self._inputs(call)))

    def _inputs(self, call: int) -> eager.Inputs:
        """Equal inputs would hide a module that remembers its last. Halves keep order and sign."""

        def halved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor / 2 if tensor.is_floating_point() and tensor.itemsize > 1 else tensor

        return _pytree.tree_map_only(torch.Tensor, halved, self._example) if call else self._example

    def _by_name(self, leaves: list[Any]) -> dict[str, Array]:
        arrays = _arrays(leaves, self._taken)
        return {v.name: array for v, array in zip(self._graph.inputs, arrays, strict=False)}

    def _outputs(self, call: eager.Call) -> list[Array]:
        arrays, arguments = _arrays(call.outputs, self._given), self._by_name(call.inputs)
        for update in self._state.updates:
            if update.name:
                arrays.append(_array(holdings.tensor(self._module, call.held, update.name)))
            else:
                arrays.append(arguments[str(update.old.name)])
        return [array.copy() for array in arrays]  # the next call may write to them


def _difference(
    names: list[Any],
    expected: list[Array],
    actual: list[Array],
    reference: Callable[[bool], list[Array]],
) -> str | None:
    """Eager PyTorch can be the one that is off, so it gets two more runs before an alarm."""
    if not comparison.difference(names, expected, actual):
        return None
    with eager.on_one_thread():  # on several, any of the writes to one place may win
        exact = expected = reference(False)
        with contextlib.suppress(InputError):  # the module may make narrow tensors of its own
            exact = reference(True)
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
    return [
        _array(torch.as_tensor(leaf))
        for leaf, argument in zip(leaves, arguments, strict=True)
        if not isinstance(argument, ConstantArgument)
    ]


def _array(tensor: torch.Tensor) -> Array:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return as_array(real.detach().cpu().contiguous())


def _run(program: Any, state: State, feeds: list[dict[str, Array]]) -> list[list[Array]]:
    """Successive calls, each with the state that the one before gave."""
    runners, results = [], []
    carried = {
        str(u.old.name): np.array(u.initial.numpy(), order="C") for u in state.updates if u.initial
    }

    def start(model: str | bytes) -> None:  # a path, if the model is too large for one message
        runners.append(ort.Runner(Path(model) if isinstance(model, str) else model, ort.options(1)))

    try:
        program.initialize_inference_session(start)
        for feed in feeds:
            results.append(outputs := runners[0].run(feed | carried))
            carried = dict(zip(carried, outputs[len(outputs) - len(carried) :], strict=True))
        return results
    finally:
        runners.clear()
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
