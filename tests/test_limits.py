"""Models at and past the stated limits. One that is past them is refused before any work."""

import numpy as np
import onnx
import pytest
from helpers import assert_matches_ort, build
from onnx import helper

import strew

SCATTER = 'y = ScatterElements <reduction = "add"> (x, {}, u)'
FEED = {"x": np.zeros(8, "f"), "i": np.array([1, 3, 0, 3]), "u": np.ones(4, "f")}


def with_functions(count, calls, last="Neg"):
    """Each function calls the next so many times."""
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    model = build(f"w = local.f0(u) {SCATTER.format('i').replace('u)', 'w)')}", FEED)
    model.opset_import.append(opsets[1])
    for k in range(count):
        called = f"f{k + 1}" if k + 1 < count else last
        domain = "" if called == "Neg" else "local"
        nodes = [
            helper.make_node(called, [f"t{n}"], [f"t{n + 1}"], domain=domain) for n in range(calls)
        ]
        model.functions.append(
            helper.make_function("local", f"f{k}", ["t0"], [f"t{calls}"], nodes, opsets)
        )
    return model


def nested(depth):
    body = SCATTER.format("i").replace("y", f"y{depth}", 1)
    for k in reversed(range(depth)):
        plain = f"g () => (float[8] e{k}) {{ e{k} = Identity(x) }}"
        inner = f"g () => (float[8] y{k + 1}) {{ {body} }}"
        body = f"y{k or ''} = If(c) <then_branch = {inner}, else_branch = {plain}>"
    return build(body, {**FEED, "c": np.array(True)})


def of_rank(rank):
    shape = {"s": [1] * (rank - 1) + [4], "flat": [4]}
    body = f"a = Reshape(i, s) b = Abs(a) c = Reshape(b, flat) {SCATTER.format('c')}"
    return build(body, FEED, constants=shape)


def sparse(size):
    model = build(SCATTER.format("i"), {"i": FEED["i"], "u": FEED["u"]})
    parts = map(onnx.numpy_helper.from_array, (np.float32([1]), np.array([0])), "xk")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return model


def test_a_sparse_initializer_in_a_branch():
    model, feed = nested(1), {**FEED, "c": np.array(True)}
    branch = model.graph.node[0].attribute[0].g
    branch.node[0].input[0] = "w"
    branch.sparse_initializer.extend(sparse(8).graph.sparse_initializer)
    branch.sparse_initializer[0].values.name = "w"
    assert_matches_ort(model, feed)


PAST = {
    "the limit is 32": lambda: of_rank(33),
    "subgraphs more than 24 deep": lambda: nested(25),
    "functions more than 100 deep": lambda: with_functions(2000, 1),
    "more than 1,000,000 nodes": lambda: with_functions(40, 2),
    "calls itself": lambda: with_functions(3, 1, last="f0"),
    "more than 2 GB": lambda: sparse(10**10),
}


@pytest.mark.parametrize("cause", PAST)
@pytest.mark.parametrize("entry", [strew.Session, strew.optimize])
def test_past_a_limit(cause, entry):
    with pytest.raises(strew.ModelError, match=cause):
        entry(PAST[cause]())


@pytest.mark.parametrize("make", [lambda: of_rank(32), lambda: with_functions(50, 1)])
def test_within_the_limits(make):
    assert_matches_ort(make(), FEED)
    assert strew.optimize(make(), FEED).report.verification.verified


@pytest.mark.parametrize(
    "link",
    [
        "{1} = GatherElements({0}, {0})",
        "{1}a = Slice({0}, one, end) {1}b = Slice({0}, zero, one) {1} = Concat <axis = 0> ({1}a, {1}b)",  # noqa: E501
        "{1}a = Add({0}, one) {1} = Mod({1}a, eight)",
    ],
)
def test_a_long_chain_that_makes_an_index(link):
    names = ["i", *(f"i{k}" for k in range(60))]
    body = " ".join(map(link.format, names, names[1:]))
    constants = {"zero": [0], "one": [1], "end": [99], "eight": [8]}
    model = build(f"{body} {SCATTER.format(names[-1])}", FEED, constants=constants)
    assert_matches_ort(model, FEED)
    assert strew.optimize(model, FEED).report.verification.verified


def test_an_index_too_large_to_fold_and_inputs_too_large_to_make_up():
    model = build(f"k = Range(zero, many, one) j = Mod(k, eight) {SCATTER.format('j')}", FEED)
    for name, value in {"zero": 0, "one": 1, "eight": 8, "many": 10**10}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), name))
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_value = 10**10
    verification = strew.optimize(model).report.verification
    assert not verification.verified and "too large" in verification.detail
