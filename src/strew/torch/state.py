"""Gives an exported graph inputs and outputs for what a call updates, which the exporter drops."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import onnx_ir
import torch
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.onnx._internal.exporter import _core, _dynamic_shapes

from strew.errors import ModelError
from strew.frontends.onnx import editing, graphs
from strew.torch.stand_ins import StandIn

SUFFIX = "_next"

_OF_WEIGHTS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass(eq=False)
class Update:
    """A tensor that a call changes: one that the module holds, or an argument."""

    old: onnx_ir.Value
    name: str | None = None  # in the module
    initial: onnx_ir.TensorProtocol | None = None
    has_output: bool = True
    fault: str | None = None  # why it cannot be carried from call to call


class State:
    """The updates of one export. Their outputs come last in the graph, in this order."""

    def __init__(self, stand_ins: dict[str, StandIn]) -> None:
        self._stand_ins = stand_ins
        self.updates: list[Update] = []

    @contextlib.contextmanager
    def exposed(self) -> Iterator[None]:
        """Steps in before the exporter's passes, which would fold initial values into the graph."""
        translate = _core._exported_program_to_onnx_program
        name_axes = _dynamic_shapes.create_rename_mapping

        def translate_with_state(traced: Any, **options: Any) -> Any:
            signature = traced.graph_signature
            results = [s for s in signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
            changes = _changes(signature.output_specs, results)
            added = [OutputSpec(OutputKind.USER_OUTPUT, spec.arg, None) for spec in changes]
            with mock.patch.object(signature, "output_specs", results + added):
                program = translate(traced, **options)
            self._add(program.model.graph, traced, changes)
            return program

        def name_axes_of_arguments(inputs: Iterable[onnx_ir.Value], shapes: Any) -> Any:
            held = {update.old for update in self.updates if update.name}
            return name_axes([value for value in inputs if value not in held], shapes)

        with (
            mock.patch.object(_core, "_exported_program_to_onnx_program", translate_with_state),
            mock.patch.object(_dynamic_shapes, "create_rename_mapping", name_axes_of_arguments),
        ):
            yield

    def _add(self, graph: onnx_ir.Graph, traced: Any, changes: list[OutputSpec]) -> None:
        arguments = {value.name: value for value in graph.inputs}
        for position, spec in enumerate(changes, -len(changes)):
            assert spec.target is not None
            new = graph.outputs[position]  # which may be a result too, or an input
            own = onnx_ir.Value(name=f"strew_update{position}", type=new.type, shape=new.shape)
            graph.append(onnx_ir.node("Identity", [new], outputs=[own]))
            graph.outputs[position] = own
            if spec.kind in _OF_WEIGHTS:
                self.updates.append(self._as_input(graph, traced, spec.target))
            else:
                self.updates.append(Update(arguments[spec.target]))
        for buffer, stand_in in self._stand_ins.items():
            if stand_in.misfit:
                update, was = self._as_input(graph, traced, buffer), stand_in.original
                update.has_output = False
                update.fault = f"turns it from {was.dtype} {list(was.shape)} into {stand_in.misfit}"
                self.updates.append(update)

    def _as_input(self, graph: onnx_ir.Graph, traced: Any, target: str) -> Update:
        old, stand_in = graph.initializers.pop(target), self._stand_ins.get(target)
        update = Update(old, stand_in.names[0] if stand_in else target, old.const_value)
        old.const_value = None
        graph.inputs.append(old)
        if stand_in is None or stand_in.is_written:
            read = self._tensors_read(traced)
            own = read.pop(target, None)
            if own is not None and (others := [k for k in read if _overlap(own, read[k])]):
                other = (
                    self._stand_ins[others[0]].names[0]
                    if others[0] in self._stand_ins
                    else others[0]
                )
                update.fault = f"writes to it, and reads the same memory as {other!r}"
        return update

    def _tensors_read(self, traced: Any) -> dict[str, Any]:
        known = traced.state_dict | traced.constants
        known |= {buffer: stand_in.original for buffer, stand_in in self._stand_ins.items()}
        used = {node.name for node in traced.graph.find_nodes(op="placeholder") if node.users}
        specs = traced.graph_signature.input_specs
        held = (s for s in specs if s.kind is not InputKind.USER_INPUT and s.arg.name in used)
        return {spec.target: known[spec.target] for spec in held}

    def outputs(self, graph: onnx_ir.Graph) -> dict[Update, onnx_ir.Value]:
        given = [update for update in self.updates if update.has_output]
        return dict(zip(given, graph.outputs[len(graph.outputs) - len(given) :], strict=True))

    def drop_unread(self, graph: onnx_ir.Graph) -> None:
        """Keep what a later call depends on: what reaches a result, or other such state."""
        outputs = self.outputs(graph)
        carried = {u.old: new for u, new in outputs.items() if u.name}
        results = [value for value in graph.outputs if value not in carried.values()]
        # A call that returns nothing is made for its updates.
        reached = _sources(results or list(carried), carried)
        for update in [u for u in self.updates if u.name and u.old not in reached]:
            self.updates.remove(update)
            if update.has_output:
                graph.outputs.remove(outputs[update])
            graph.inputs.remove(update.old)
            update.old.const_value = update.initial  # its shape may still be asked for
            graph.register_initializer(update.old)
            editing.remove_dead(graph)

    def settle(self, model: onnx_ir.Model) -> None:
        """Name the state that a later call depends on, or refuse it."""
        graph = model.graph
        self.drop_unread(graph)
        for update in self.updates:
            if update.fault:
                raise ModelError(
                    f"a later call depends on {update.name!r}, which cannot be an input and an "
                    f"output of the file: a call {update.fault}. Pass it as an argument, and "
                    "return its new value"
                )
        outputs = self.outputs(graph)
        own = {*outputs.values(), *(update.old for update in self.updates if update.name)}
        taken = {value.name for value in (*graph.inputs, *graph.outputs) if value not in own}

        def give(value: onnx_ir.Value, name: str) -> None:
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name

        for update in self.updates:
            if update.name:
                give(update.old, update.name)
        for update, new in outputs.items():
            give(new, f"{update.old.name}{SUFFIX}")
            new.shape = update.old.shape
        if self.updates:
            onnx_ir.passes.common.NameFixPass()(model)  # inner values give way


def _changes(specs: list[OutputSpec], results: list[OutputSpec]) -> list[OutputSpec]:
    """An argument's new value needs no output of its own where the module returns it."""
    returned = {spec.arg.name for spec in results if isinstance(spec.arg, TensorArgument)}
    of_arguments = [s for s in specs if s.kind is OutputKind.USER_INPUT_MUTATION]
    return [
        *(spec for spec in of_arguments if spec.arg.name not in returned),
        *(spec for spec in specs if spec.kind in _OF_WEIGHTS),
    ]


def _sources(
    values: list[onnx_ir.Value], carried: dict[onnx_ir.Value, onnx_ir.Value]
) -> set[onnx_ir.Value]:
    """All that these values depend on, also through the calls before."""
    reached, pending = set(values), list(values)
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None:
            read = [carried[value]] if value in carried else []
        elif graphs.is_op(node, ["Shape", "Size"]):
            read = [source for source in node.inputs if source and not _is_input(source)]
        else:
            operands = node.inputs[:1] if graphs.is_op(node, ["CastLike"]) else node.inputs
            read = [*filter(None, operands), *graphs.captured(node)]
        pending += set(read) - reached
        reached.update(read)
    return reached


def _is_input(value: onnx_ir.Value | None) -> bool:
    """Or a copy of one, and so of a shape that no tensor's contents decide."""
    node = None if value is None else value.producer()
    return node is None or (graphs.is_op(node, ["Identity"]) and _is_input(node.inputs[0]))


def _overlap(first: torch.Tensor, second: Any) -> bool:
    pair = first, second
    if not all(isinstance(t, torch.Tensor) and t.layout is torch.strided for t in pair):
        return False
    if first.untyped_storage() is not second.untyped_storage():
        return False
    marks = torch.zeros(first.untyped_storage().nbytes(), dtype=torch.bool)

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [step * size for step in tensor.stride()]
        return marks.as_strided(
            (*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size
        )

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
