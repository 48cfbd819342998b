"""`strew.Session`: runs an ONNX model, and is called like ONNX Runtime's InferenceSession."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir

from strew import process
from strew.backends.cpu import threads as thread_pool
from strew.errors import InputError
from strew.frontends.onnx.loading import ModelSource, load_model
from strew.rewriting.importing import as_onnx
from strew.runtime import interface, plan
from strew.runtime.interface import NodeArg

# A parsed model is full of reference cycles. Above this size it is worth collecting at once.
_LARGE_MODEL_BYTES = 16 * 2**20


class Session:
    """An ONNX model, ready to run from any number of threads.

    `model` is a path, bytes or an `onnx.ModelProto`; the path may be a Paddle or OneFlow program's.
    `threads` defaults to the processors that the process may use.
    """

    def __init__(self, model: ModelSource | onnx_ir.Model, threads: int | None = None) -> None:
        self.threads = thread_pool.checked_count(threads)
        weight_bytes = process.unforked(self._load, model)
        if weight_bytes > _LARGE_MODEL_BYTES:
            gc.collect()

    def _load(self, source: ModelSource | onnx_ir.Model) -> int:
        model = source if isinstance(source, onnx_ir.Model) else load_model(as_onnx(source))
        reader = plan.read(model)
        self.inputs = interface.inputs_of(model)
        self._outputs = [NodeArg.of(value) for value in model.graph.outputs]
        self._positions = {output.name: position for position, output in enumerate(self._outputs)}
        self._plan = plan.Plan(reader, self.threads)
        self._values = {value.name: value for value in self._plan.inputs}
        return sum(tensor.nbytes for tensor in reader.tensors.values())

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them for None. Each result is a new array."""
        if isinstance(output_names, str):
            raise InputError(
                f"expected a list of output names, such as [{output_names!r}], or None"
            )
        for name in output_names or ():
            if name not in self._positions:
                known = ", ".join(map(repr, self._positions))
                raise InputError(f"the model has no output {name!r}; it has {known}")
        accepted = interface.accept_all(self.inputs, input_feed)
        given = {self._values[name]: array for name, array in accepted.items()}
        results = process.unforked(self._plan.run, given)
        return (
            [results[self._positions[name]] for name in output_names] if output_names else results
        )

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return [given.declared for given in self.inputs.values() if not given.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [given.declared for given in self.inputs.values() if given.has_default]

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def describe(self) -> list[str]:
        """The steps of a run: each kernel as its loop, and each call of ONNX Runtime."""
        return list(self._plan.description)
