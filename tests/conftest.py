import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

import strew  # noqa: F401  (turns ONNX Runtime's telemetry off before anything loads it)
from strew.arrays import plans
from strew.backends.cpu import kernel, long_groups, machine, schedules, sorting, tiling
from strew.backends.shared import grouped

# Triton reads this as it is imported. With a GPU, `make gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

# STREW_EXAMPLES=5000 makes the property tests a long, unseeded search.
EXAMPLES = os.environ.get("STREW_EXAMPLES")
settings.register_profile(
    "strew",
    max_examples=int(EXAMPLES or 100),
    derandomize=not EXAMPLES,
    phases=list(Phase) if EXAMPLES else [Phase.generate],  # shrinking a graph takes minutes
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def pytest_unconfigure():
    gc.unfreeze()  # a command that ran in this process froze them, and Triton reports leaks


def pytest_collectstart():
    settings.load_profile("strew")  # again for each module: PyTorch's test helpers load their own


@pytest.fixture
def fresh_plans():
    """A plan keeps the schedules and the memory that it was made with."""

    def forget():
        plans._plan_for.cache_clear()
        plans.recent.clear()

    forget()
    yield
    forget()


@pytest.fixture
def low_thresholds(monkeypatch, fresh_plans):
    """Small inputs take the schedules of large ones: threads, sorting, hubs and chunks."""
    from strew.backends.gpu import machine as gpu
    from strew.backends.gpu import schedules as gpu_schedules

    monkeypatch.setattr(schedules, "TINY", 4)
    monkeypatch.setattr(schedules, "_LINE_BYTES", 8)
    monkeypatch.setattr(schedules, "_WIDE_ROW_BYTES", 12)
    monkeypatch.setattr(schedules, "_UPDATES_PER_LARGE_COPY", 1)
    monkeypatch.setattr(kernel, "_CACHED_BYTES", 64)
    monkeypatch.setattr(schedules, "_UPDATES_PER_COPY", 8)
    monkeypatch.setattr(kernel, "_TASK_WORK", 8)
    monkeypatch.setattr(sorting, "_KEYS_PER_TASK", 4)
    monkeypatch.setattr(tiling, "TILE", 4)
    monkeypatch.setattr(tiling, "MIN_LINES", 5)
    monkeypatch.setattr(tiling, "_LINE_BYTES", 16)
    monkeypatch.setattr(machine, "_MIN_HUB", 12)
    monkeypatch.setattr(schedules, "SHORT_SUM", 6)
    monkeypatch.setattr(schedules, "_CACHED_ELEMENTS", 2)
    monkeypatch.setattr(grouped, "_RUN", 2)
    monkeypatch.setattr(long_groups, "STRETCH", 2)
    monkeypatch.setattr(machine.Cpu, "piece", 4)
    monkeypatch.setattr(machine.Cpu, "long_group", 12)
    monkeypatch.setattr(gpu, "_MAX_FOLD", 2)
    monkeypatch.setattr(gpu.Gpu, "piece", 2)
    monkeypatch.setattr(gpu_schedules, "_WIDE_ROW_BYTES", 12)
