"""The onnx package's own tests for the indexing operators, through `strew.backend`."""

import importlib

import numpy as np
import onnx
import pytest
from helpers import kernels
from onnx.backend.test.case import node as registry

import strew

OPERATORS = (
    "scatter scatterelements scatternd gather gatherelements gathernd tensorscatter maxunpool"
)
for operator in OPERATORS.split():
    importlib.import_module(f"onnx.backend.test.case.node.{operator}")
CASES = list(registry._NodeTestCases)


def test_the_cases_were_found():
    assert len(CASES) >= 30


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    if case.name.endswith("unpool_export_with_output_shape") and onnx.__version__ < "1.24":
        pytest.skip("this onnx release expects a result that its own specification contradicts")
    prepared = strew.backend.prepare(case.model)
    assert kernels(prepared.session) == prepared.session.describe()
    for inputs, outputs in case.data_sets:
        for actual, expected in zip(prepared.run(inputs), outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_run_node_and_results_by_name():
    case = next(case for case in CASES if case.name == "test_scatternd_add")
    ((inputs, (expected,)),) = case.data_sets
    node = case.model.graph.node[0]
    np.testing.assert_array_equal(strew.backend.run_node(node, inputs)[node.output[0]], expected)
    assert not strew.backend.supports_device("CUDA")
