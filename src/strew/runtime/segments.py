"""The parts of a model that ONNX Runtime runs, each as one session."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir

from strew.backends.cpu.threads import Pool
from strew.errors import BadIndexError, ModelError
from strew.frontends.onnx import maps
from strew.frontends.onnx.inference import ExtentNames
from strew.frontends.onnx.reader import Reader
from strew.frontends.onnx.weights import array_of, external_tensors
from strew.ir import dtypes
from strew.ir.dtypes import Array
from strew.ir.expr import Buffer, Expr, Value, loaded, symbols
from strew.ir.host import Env
from strew.ir.statements import Gather, Statement
from strew.passes.fusion import Partition
from strew.runtime import ort
from strew.runtime.steps import IndexReport, bind

# A constant this small is copied into each session that uses it. Larger ones are shared.
_COPIED_BYTES = 1024


@dataclass(eq=False)
class Segment:
    statements: list[Statement]
    outputs: dict[Value, None] = field(default_factory=dict)
    dims: list[Expr] = field(default_factory=list)  # of tensors that stay inside

    def uses(self, partition: Partition) -> list[Value]:
        """The values that come from outside."""
        made = {result for statement in self.statements for result in statement.results}
        needed = (partition.resolve(o) for statement in self.statements for o in statement.operands)
        return [value for value in dict.fromkeys(needed) if value not in made]


class Weights:
    """A model's constants. One that several steps use exists once, and they all point at it."""

    def __init__(self, reader: Reader, uses: Iterable[Value]) -> None:
        self._tensors, self._users = reader.tensors, Counter(uses)
        self.arrays: dict[Value, Array] = {}

    def array(self, value: Value) -> Array:
        if value not in self.arrays:
            tensor = self._tensors[value]
            array = array_of(tensor)
            if tensor.dtype == onnx_ir.DataType.STRING:
                array = np.char.decode(array, "utf-8").astype(object)
            self.arrays[value] = np.require(array, requirements=["C", "A"])
        return self.arrays[value]

    def is_shared(self, value: Value) -> bool:
        tensor = self._tensors[value]
        is_plain = isinstance(value, Buffer) and dtypes.kind(value.dtype) != "bits"
        return is_plain and self._users[value] > 1 and tensor.nbytes > _COPIED_BYTES


class Sessions:
    """Opens the sessions of one model's segments."""

    def __init__(
        self, reader: Reader, partition: Partition, weights: Weights, pool: Pool, is_alone: bool
    ) -> None:
        self.reader, self.partition, self.pool = reader, partition, pool
        self._weights, self._is_alone = weights, is_alone
        self._declared_names = reader.declared_names()
        self._taken = {value.name for value in reader.values.values()}
        self._external = next(external_tensors(reader.model), None)

    def open(
        self, segment: Segment, inputs: Sequence[Value], measured: Sequence[Value]
    ) -> ort.Runner:
        """Its outputs are the segment's own, then the shapes of `measured`."""
        reader, graph = self.reader, self._graph(segment, inputs, measured)
        settings, borrowed = ort.options(self.pool.threads), []
        if not self._is_alone:
            ort.share_processors(settings)
        if self._external is not None:
            ort.set_weights_folder(settings, self._external.base_dir)
        for value in filter(reader.program.constants.__contains__, segment.uses(self.partition)):
            onnx_ir.serde.serialize_tensor_into(graph.initializer.add(), reader.tensors[value])
            graph.initializer[-1].name = value.name
            if self._weights.is_shared(value):
                borrowed.append(ort.to_value(self._weights.array(value)))
                settings.add_initializer(value.name, borrowed[-1])
        maps.restore(graph)
        model = ort.assemble(graph, reader.model.opset_imports).SerializeToString()
        del graph
        return ort.Runner(model, settings, borrowed)

    def _graph(
        self, segment: Segment, inputs: Sequence[Value], measured: Sequence[Value]
    ) -> onnx.GraphProto:
        reader, partition = self.reader, self.partition
        graph, names = onnx.GraphProto(name="segment"), ExtentNames(self._declared_names)

        def declaration(value: Value) -> onnx.ValueInfoProto:
            return onnx.ValueInfoProto(name=value.name, type=reader.type_of(value, names))

        for value in inputs:
            if reader.type_of(value, names) is None:
                raise ModelError(f"the type of {value.name!r} is neither declared nor inferable")
            graph.input.append(declaration(value))
        operands = dict.fromkeys(o for statement in segment.statements for o in statement.operands)
        for twin in filter(partition.aliases.__contains__, operands):
            source = partition.resolve(twin).name
            graph.node.append(onnx.helper.make_node("Identity", [source], [twin.name]))
        for node in dict.fromkeys(statement.origin for statement in segment.statements):
            onnx_ir.serde.serialize_node_into(graph.node.add(), node)
            graph.node[-1].ClearField("metadata_props")
        inner = (r for s in segment.statements for r in s.results if r not in segment.outputs)
        graph.value_info.extend(declaration(value) for value in inner if isinstance(value, Buffer))
        graph.output.extend(map(declaration, segment.outputs))
        for value in measured:
            name = f"{value.name}#shape"
            while name in self._taken:
                name += "#"
            graph.node.append(onnx.helper.make_node("Shape", [value.name], [name]))
            graph.output.add(name=name)
        return graph


class SegmentStep:
    def __init__(self, segment: Segment, sessions: Sessions) -> None:
        constants = sessions.reader.program.constants
        self._inputs = [v for v in segment.uses(sessions.partition) if v not in constants]
        self._outputs = list(segment.outputs)
        measured = list(dict.fromkeys(dim.payload[0] for dim in segment.dims))
        self._dims = [
            (d, len(self._outputs) + measured.index(d.payload[0]), d.payload[1])
            for d in segment.dims
        ]
        self._session = sessions.open(segment, self._inputs, measured)
        self._report = _InputIndexReport(segment, sessions.reader)
        self._pool = sessions.pool

    def __call__(self, env: Env) -> None:
        feed = {value.name: env[value] for value in self._inputs}
        self._pool.rest()
        try:
            results = self._session.run(feed)
        except BadIndexError:
            self._report(env)
            raise
        env.update(zip(self._outputs, results, strict=False))
        for dim, position, axis in self._dims:
            env[dim] = int(results[position][axis])


class _InputIndexReport:
    """ONNX Runtime does not say where a bad index is. If it came in with the inputs, we can."""

    def __init__(self, segment: Segment, reader: Reader) -> None:
        program, inputs = reader.program, set(reader.program.inputs)
        gathers = [s for s in segment.statements if isinstance(s, Gather)]
        self._report = IndexReport(program, gathers, through=gathers)
        self._report.checks = [
            (label, exprs)
            for label, exprs in self._report.checks
            if inputs.issuperset([*loaded(*exprs), *(s.payload[0] for s in symbols(*exprs))])
        ]

    def __call__(self, env: Env) -> None:
        needed = symbols(*(expr for _, exprs in self._report.checks for expr in exprs))
        bind(((symbol, symbol.payload[0], symbol.payload[1]) for symbol in needed), env)
        self._report(env)
