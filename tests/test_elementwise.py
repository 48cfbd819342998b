"""Elementwise operators inside a kernel, against ONNX Runtime, on awkward values."""

import numpy as np
import pytest
from helpers import assert_matches_ort, build, kernels

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 100.0, -100.0, 1e-20, np.inf, -np.inf, np.nan]
WHOLE = [0, 1, -1, 2, -7, 7, 100, -128, 127]
CONSTANTS = {"two": 2, "minus_three": -3, "half": 0.5, "minus_half": -0.5, "minus_one": -1}

ANY = [f"{op}(a, b)" for op in "Add Sub Mul Min Max Equal Less Greater LessOrEqual".split()]
ANY += ["Neg(a)", "Abs(a)", "Clip(a, minus_three, two)", 'Clip(a, "", two)', "Div(a, minus_three)"]
ANY += [f"Cast<to = {code}>(a)" for code in (1, 9, 10, 11)]
FLOAT = [f"{op}(a)" for op in "Exp Sqrt Reciprocal Sigmoid IsNaN".split()]
FLOAT += ["Div(a, b)", "Sum(a, b, a)", "LeakyRelu<alpha = 0.2>(a)"]
FLOAT += [f"Pow(a, {power})" for power in ("two", "half", "minus_half", "minus_one")]
INTEGER = ["Mod(a, minus_three)", "Mod(a, two)", "Mod<fmod = 1>(a, two)", "Cast<to = 2>(a)"]
TABLE = [(node, dtype) for node in ANY + FLOAT for dtype in ("float32", "float16")]
TABLE += [(node, dtype) for node in ANY + INTEGER for dtype in ("int32", "int64")]
TABLE += [(node, "float64") for node in ("Exp(a)", "Max(a, b)", "Sqrt(a)")]
TABLE += [(f"{op}(a, b)", "bool") for op in ("And", "Or", "Xor", "Equal")]
TABLE += [("Not(a)", "bool"), ("Cast<to = 1>(a)", "bool"), ("Cast<to = 7>(a)", "float32")]


@pytest.mark.parametrize(("node", "dtype"), TABLE)
def test_operator(node, dtype):
    values = np.array(SPECIAL[: 10 if "to = 7" in node else None] if "float" in dtype else WHOLE)
    a, b = (np.ascontiguousarray(grid).astype(dtype) for grid in np.meshgrid(values, values))
    feed = {"rows": a, "b": b, "ids": np.arange(len(a))}
    constants = {name: np.array(value).astype(dtype) for name, value in CONSTANTS.items()}
    model = build(f"a = Gather(rows, ids)  y = {node}", feed, constants=constants)
    tolerance = {"float32": 1e-6, "float64": 1e-12, "float16": 1e-3}.get(dtype, 0)
    session = assert_matches_ort(model, feed, tolerance=tolerance)
    assert len(kernels(session)) == len(session.describe()) == 1
