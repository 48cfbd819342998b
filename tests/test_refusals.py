"""A file that Strew writes refuses the shapes that its source refuses."""

import numpy as np
import onnx
import pytest
import torch
from exports import assert_exports, run, with_table
from helpers import MODELS, assert_same, build, model_feed

import strew
import strew.torch
from strew.runtime import ort


def ones(*shape):
    return np.ones(shape, "f")


def optimized(model, target="onnxruntime"):
    return strew.optimize(model, target=target, verify=False).model


def assert_refuses_too(model, good, bad, target="onnxruntime"):
    """So do the result in a session, and the result when it is optimized again."""
    result, (expected,) = optimized(model, target), ort.reference(model).run(good)
    files = [model, result, optimized(result, "no-scatter")]
    session = strew.Session(result)
    for compute in [*(ort.reference(m).run for m in files), lambda feed: session.run(None, feed)]:
        assert_same(compute(good)[0], expected)
        with pytest.raises(strew.StrewError):
            compute(good | bad)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "no-scatter"])
@pytest.mark.parametrize("count", [3, 3000])
def test_more_updates_than_indices_whose_axes_have_one_name(target, count):
    good = {"x": ones(9, 64), "i": np.arange(count)[:, None] % 9, "u": ones(count, 64)}
    fixed = {name: [1] for name in good}
    model = build('y = ScatterND<reduction = "add">(x, i, u)', good, static=fixed)
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "i_0"
    assert_refuses_too(model, good, {"u": ones(count + 1, 64)}, target)


@pytest.mark.parametrize(
    ("body", "bad"),
    [
        ('y = ScatterND<reduction = "add">(x, i, u)', {"u": ones(2, 1)}),
        ("t = ScatterND(x, i, v)  y = ScatterND(t, i, u)", {"v": ones(3, 4)}),
        ("t = ScatterND(x, i, u)  y = Slice(t, zero, one)", {"x": ones(2, 4)}),
        (
            """w = Transpose(v)  h = MatMul(x, w)  s = Shape<end = 1>(h)  n = Squeeze(s, zero)
            r = Range(c0, n, c1)  j = Unsqueeze(r, one)  b = Slice(x, zero, two, one)
            y = ScatterND(h, j, b)""",
            {"v": ones(2, 5)},
        ),
    ],
)
def test_the_checks_of_work_that_is_removed(body, bad):
    good = {"x": ones(5, 4), "u": ones(2, 4), "v": ones(2, 4)}
    constants = {"i": [[1], [2]], "zero": [0], "one": [1], "two": [2], "c0": 0, "c1": 1}
    assert_refuses_too(build(body, good, constants=constants), good, bad)


def test_updates_of_an_unknown_rank():
    good = {"x": ones(5, 3), "i": np.array([[1], [1]]), "u": ones(2, 3)}
    model = build('y = ScatterND<reduction = "add">(x, i, u)', good)
    for declared in model.graph.input:
        declared.type.tensor_type.ClearField("shape")
    assert_refuses_too(model, good, {"u": ones(3, 2)})


def test_a_mask_that_selects_beyond_the_data():
    body = """p = NonZero(m)  i = Transpose(p)  n = Shape<end = 1>(i)  u = Expand(v, n)
        y = ScatterND(x, i, u)"""
    good = {"x": ones(2), "m": np.array([True, False, False]), "v": np.zeros((), "f")}
    assert_refuses_too(build(body, good), good, {"m": np.ones(3, bool)})


def test_the_error_names_the_node_and_the_cause():
    good = {"x": ones(5, 4), "u": ones(2, 4)}
    body = '[write] y = ScatterND<reduction = "add">(x, i, u)'
    result = optimized(build(body, good, constants={"i": [[1], [2]]}))
    with pytest.raises(strew.InputError, match="'write': updates have shape"):
        ort.reference(result).run(good | {"u": ones(2, 1)})


@pytest.mark.parametrize("path", sorted(MODELS.rglob("*.onnx")), ids=lambda path: path.stem)
def test_fixed_shapes_need_no_check(path):
    model = onnx.load(path)
    for declared, array in zip(model.graph.input, model_feed(path).values(), strict=True):
        for dim, extent in zip(declared.type.tensor_type.shape.dim, array.shape, strict=True):
            dim.dim_value = extent
    checks = [node.name for node in optimized(model).graph.node if ": " in node.name]
    # The number of a mask's elements depends on data, and these write one value for each.
    assert not checks or path.name.startswith(("mask_put", "masked_scatter"))


def written(x, key, values):
    x = x.clone()
    x[key] = values
    return x


MASK = torch.tensor([True, False, True, False])


@pytest.mark.parametrize("exporter", [strew.torch.export, with_table])
@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, new: written(x, slice(2, 2 + new.shape[0]), new), [(8,), (3,)], [(4,), (5,)]),
        (lambda x, new: written(x, slice(0, 3), new), [(8, 2), (3, 2)], [(2, 2), (3, 2)]),
        (lambda x, new: written(x, ..., new), [(3,), (3,)], [(3,), (4,)]),
        (written, [(4,), MASK, (2,)], [(4,), MASK[:1], (1,)]),
        (written, [(4,), MASK, (2,)], [(4,), MASK, (3,)]),
        (
            lambda x, ids, rows: x.index_add(0, ids, rows),
            [(4, 64), torch.arange(3), (3, 64)],
            [(4, 64), torch.arange(3), (5, 64)],
        ),
    ],
)
def test_an_export(function, good, bad, exporter):
    good, bad = ([torch.ones(a) if type(a) is tuple else a for a in args] for args in (good, bad))
    program = assert_exports(function, good, exporter=exporter)
    with pytest.raises((IndexError, RuntimeError)):
        function(*bad)
    with pytest.raises(strew.StrewError):
        run(program, bad)


@pytest.mark.parametrize("exporter", [strew.torch.export, with_table])
def test_a_number_written_through_a_mask_of_another_length(exporter):
    def clear(x, mask):
        x = x.clone()
        x[mask] = 0
        return x

    examples = [(torch.ones(n, 3), torch.arange(n) % 2 == 0) for n in (5, 1, 0)]
    program = assert_exports(clear, *examples, exporter=exporter)
    for rows, flags in [(4, 1), (1, 4)]:
        with pytest.raises(strew.StrewError):
            run(program, (torch.ones(rows, 3), torch.ones(flags, dtype=torch.bool)))
