"""The `onnx.backend` interface, on `strew.Session`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from strew.errors import InputError
from strew.runtime.session import Session

Inputs = Mapping[str, Any] | Sequence[Any] | np.ndarray


class Prepared(BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is by name, in order, or one array. Results go by position or name."""
        names = [declared.name for declared in self.session.get_inputs()]
        outputs = [declared.name for declared in self.session.get_outputs()]
        results = self.session.run(None, _by_name(names, inputs))
        return tuple.__new__(namedtupledict("Outputs", outputs), results)


class StrewBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise InputError(f"models run on the CPU, not on {device!r}")
        return Prepared(Session(model, kwargs.get("threads")))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Inputs,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        make = onnx.helper
        given = _by_name([name for name in node.input if name], inputs)
        feed = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = make.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = make.make_model(
            make.make_graph([node], "node", declared, outputs), opset_imports=[opset]
        )
        return cls.prepare(model, device, **kwargs).run(feed)


def _by_name(names: Sequence[str], inputs: Inputs) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    ordered = [inputs] if isinstance(inputs, np.ndarray) else inputs
    if len(ordered) != len(names):
        raise InputError(f"expected {len(names)} inputs ({', '.join(names)}), got {len(ordered)}")
    return dict(zip(names, ordered, strict=True))


is_compatible = StrewBackend.is_compatible
prepare = StrewBackend.prepare
run = run_model = StrewBackend.run_model
run_node = StrewBackend.run_node
supports_device = StrewBackend.supports_device
