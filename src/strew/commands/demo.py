"""`strew demo`"""

import functools

import numpy as np
import onnx

from strew.checking import timing
from strew.commands import bench, display, optimize
from strew.optimizer import api
from strew.runtime import ort
from strew.runtime.session import Session

_FEATURES = 64

# One GraphSAGE layer, with its mean over neighbours spelled as PyTorch's exporter does.
_LAYER = f"""
<ir_version: 10, opset_import: ["": 20]>
sage (float[nodes, {_FEATURES}] x, int64[edges] source, int64[edges] target)
    => (float[nodes, {_FEATURES}] y)
    <int64[1] last = {{-1}}, float one = {{1}}>
{{
    messages = Gather(x, source)
    message_shape = Shape(messages)
    column = Unsqueeze(target, last)
    index = Expand(column, message_shape)
    node_shape = Shape(x)
    zeros = ConstantOfShape(node_shape)
    total = ScatterElements<reduction = "add">(zeros, index, messages)
    node_count = Shape<end = 1>(x)
    no_edges = ConstantOfShape(node_count)
    edge_count = Shape(target)
    ones = Expand(one, edge_count)
    degree = ScatterElements<reduction = "add">(no_edges, target, ones)
    divisor = Max(degree, one)
    divisors = Unsqueeze(divisor, last)
    mean = Div(total, divisors)
    from_neighbours = MatMul(mean, neighbour_weight)
    from_self = MatMul(x, self_weight)
    mixed = Add(from_neighbours, from_self)
    y = Relu(mixed)
}}
"""


def demo_model() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_LAYER), np.random.default_rng(0)
    for name in ("neighbour_weight", "self_weight"):
        weight = rng.standard_normal((_FEATURES, _FEATURES), np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def run_demo() -> None:
    model = demo_model()
    session = Session(model)
    display.say(f"A GraphSAGE layer of {len(model.graph.node)} ONNX nodes runs as:", "bold")
    for step in session.describe():
        display.say(f"  {step}")
    feed = bench.make_up(model, session)
    display.show_arrays("made-up input", feed)
    bench.compare(model, session, feed)
    display.say()
    display.say("Rewritten as standard ONNX, which needs no Strew to run:", "bold")
    optimized = api.optimize(model)
    optimize.show_report(optimized.report)
    display.say(optimized.report.verification.detail)
    runners = {
        "before": ort.reference(model, session.threads),
        "after": ort.reference(optimized.model, session.threads),
    }
    seconds = timing.race({name: functools.partial(r.run, feed) for name, r in runners.items()})
    display.say(
        f"In ONNX Runtime it is {seconds['before'] / seconds['after']:.2f}x as fast.", "bold"
    )
