"""Exported models against one-thread ONNX Runtime."""

import tracemalloc

import numpy as np
import pytest
from helpers import MODELS, assert_matches_ort, kernels, model_feed

import strew
from strew.checking.samples import Sampler
from strew.checking.sizes import Scale
from strew.frontends.onnx.loading import load_model
from strew.runtime import ort, plan

NETWORKS = sorted(MODELS.glob("*.onnx"))
IDIOMS = sorted(MODELS.glob("*/*.onnx"))
GRAPH_NETWORKS = [path for path in NETWORKS if path.name.startswith(("sage", "gcn", "gat", "gin"))]


def name(path):
    return path.stem


@pytest.mark.parametrize("path", NETWORKS, ids=name)
def test_network(path):
    feeds = [model_feed(path, "small"), model_feed(path, "medium"), model_feed(path, "small", 1)]
    session = assert_matches_ort(path, *feeds, tolerance=2e-4)
    assert not any("Scatter" in step for step in set(session.describe()) - set(kernels(session)))


@pytest.mark.parametrize("path", IDIOMS, ids=name)
def test_idiom_at_recorded_and_made_up_sizes(path):
    session = assert_matches_ort(path, model_feed(path))
    sampler, reference = Sampler(plan.read(load_model(path))), ort.reference(path)
    scales = [Scale(3000, 700, 3, 11), Scale(40, 9, 1, 3), Scale(6, 6, 6, 6), Scale(1, 1, 1, 1)]
    valid = 0
    for feed in sampler.attempts(scales, negative=True):
        try:
            reference.run(feed)
        except strew.StrewError:
            continue
        assert_matches_ort(path, feed, tolerance=1e-5, session=session)
        valid += 1
    assert valid >= 2


@pytest.mark.parametrize("path", GRAPH_NETWORKS, ids=name)
@pytest.mark.parametrize("edges", ["hub", "sorted", "none", "loops", "negative"])
def test_graph_network_on_odd_graphs(path, edges):
    feed = model_feed(path, "medium")
    ends = feed["in1"]
    feed["in1"] = {
        "hub": np.where(np.arange(ends.shape[1]) % 4 == 0, [[3], [7]], ends),
        "sorted": ends[:, np.argsort(ends[1])],
        "none": ends[:, :0],
        "loops": ends[[0, 0]],
        "negative": ends - 5000 * (ends % 2),
    }[edges]
    feed["in1"] = np.ascontiguousarray(feed["in1"])
    assert_matches_ort(path, feed, tolerance=2e-3)


@pytest.mark.parametrize("path", GRAPH_NETWORKS, ids=name)
def test_no_temporary_of_edges_times_features(path):
    feed = model_feed(path, "small")
    feed["in1"] = np.random.default_rng(0).integers(0, 61, (2, 200_000))
    session = strew.Session(path)
    assert not any("Expand" in step for step in set(session.describe()) - set(kernels(session)))
    tracemalloc.start()
    session.run(None, feed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 * 64 * 4 / 2
