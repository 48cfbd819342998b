"""Strew beside the rest of a process: its threads, signals, memory and tensors."""

import faulthandler
import functools
import io
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build

import strew
from strew.backends.cpu import jit
from strew.ir import expr

IDS = torch.tensor([2, 0])


def alone(test):
    """Runs a test that changes the process, or that can hang, in a process of its own."""

    @functools.wraps(test)
    def launch():
        call = f"import conftest, test_process; test_process.{test.__name__}.__wrapped__()"
        done = subprocess.run(
            [sys.executable, "-c", call], cwd=Path(__file__).parent, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr[-3000:]

    return launch


def interrupted(call, events, stride):
    """Raises KeyboardInterrupt at one after another of the places where a signal is handled."""

    def profile(_frame, event, _):
        if event in events and not next(countdown):
            raise KeyboardInterrupt

    for steps in itertools.count(0, stride):
        countdown = itertools.count(steps, -1)
        sys.setprofile(profile)
        try:
            call(steps)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(countdown) >= 0:
            return


@alone
def test_threads_and_forks_go_on_after_ctrl_c():
    def call(size):
        return strew.segment_reduce(np.ones((4, 1)), [0, 1, 1, 0], 40_000 + size)

    def compile_one(number):
        return jit.Compiled(f"define i32 @kernel() {{ ret i32 {number} }}")

    faulthandler.dump_traceback_later(120, exit=True)
    sys.unraisablehook = lambda _: None
    call(0)
    interrupted(call, ("call", "c_return"), 1)
    interrupted(compile_one, ("call", "c_return"), 1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(strew.take, np.int16([4, 5]), [1]).result() == 5
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int(call(1).sum() != 4 or strew.take(np.int8([4, 5]), 1) != 5))
    assert os.waitpid(child, 0)[1] == 0


def test_threads_that_build_one_expression_get_one_node(monkeypatch):
    create, together = expr.weakref.KeyedRef.__new__, threading.Barrier(4)

    def slowly(*args):
        time.sleep(0.002)
        return create(*args)

    def intern(number):
        together.wait()
        return expr.const(number)

    monkeypatch.setattr(expr.weakref.KeyedRef, "__new__", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(intern, [987_654_321] * 4))) == 1


@alone
def test_kernels_that_are_dropped_leave_nothing():
    def peak_after(numbers):
        for number in numbers:
            jit.Compiled(f"define i64 @kernel() {{ ret i64 {number} }}")
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before = peak_after(range(200))
    assert peak_after(range(200, 700)) - before < 1500  # KiB


@alone
def test_subnormal_numbers_are_kept_in_any_mode():
    values, ids = np.full((100_000, 64), 1e-40, "f"), np.arange(100_000) % 2500
    expected = values[:40].sum(0).tobytes() * 2500
    torch.set_flush_denormal(True)
    for threads, given in itertools.product([1, 2], [values, torch.from_numpy(values)]):
        strew.set_num_threads(threads)
        assert np.asarray(strew.segment_reduce(given, ids)).tobytes() == expected
    assert (torch.tensor(1e-30) * 1e-10).item() == 0  # the caller's mode is back


@alone
def test_pytorchs_thread_count_holds_everywhere():
    def threads_started():
        before = len(os.listdir("/proc/self/task"))  # noqa: PTH208
        strew.segment_reduce(values, strew.prepare(ids, 5000))
        strew.segment_reduce(values, ids, 5000)
        return len(os.listdir("/proc/self/task")) - before  # noqa: PTH208

    torch.set_num_threads(1)
    values, ids = torch.ones(200_000, 32), torch.arange(200_000) % 5000
    assert not threads_started()
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(threads_started).result()
    if not (child := os.fork()):
        os._exit(threads_started())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("width", [3, 100_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_arguments_and_results_can_be_resized(width, dtype):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, ids: x[ids] * 1, backend="strew")
    for call in [strew.take, compiled] * 3:
        x, ids = torch.arange(3, dtype=dtype).outer(torch.ones(width, dtype=dtype)), IDS.clone()
        result = call(x, ids)
        strew.at(x)[ids].add(result, out=x)
        strew.segment_reduce(result, strew.prepare(ids))
        for tensor in (x, ids, result):
            tensor.resize_(10 * width)
        assert result[: 2 * width : width].tolist() == [2, 0]


def test_a_sessions_input_can_be_resized():
    feed = {"x": np.ones(3, "f"), "i": np.array([2, 0])}
    session, x = strew.Session(build("y = GatherElements(x, i)", feed)), torch.arange(3.0)
    assert session.run(None, feed | {"x": x})[0].tolist() == [2, 0]
    assert len(x.resize_(9)) == 9


def test_a_results_memory_is_used_again_only_when_it_is_free():
    def result(number):
        return strew.take(torch.full((3, 600_000), float(number)), IDS)

    strew.release_memory()
    address = result(0).data_ptr()
    assert result(0).data_ptr() == address
    holders = [
        lambda tensor: tensor[1:],
        lambda tensor: tensor.numpy(),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: tensor.share_memory_(),
    ]
    for hold in holders:
        held = hold(result(1))
        result(2)
        is_storage = isinstance(held, torch.UntypedStorage)
        assert ((torch.empty(0).set_(held) if is_storage else held) == 1).all()


def test_a_saved_result_holds_nothing_of_an_earlier_one():
    strew.release_memory()
    strew.take(torch.full((3, 600_000), 7.0), IDS)
    torch.save(strew.take(torch.zeros(3, 580_000), IDS), saved := io.BytesIO())
    assert np.float32([7, 7]).tobytes() not in saved.getvalue()


def test_a_tensor_whose_memory_was_freed_is_refused():
    x = torch.ones(3)
    for _ in range(3):
        strew.take(x, IDS)
    x.untyped_storage().resize_(0)
    with pytest.raises(strew.InputError, match="has no memory"):
        strew.take(x, IDS)


def test_a_torchscript_trace_is_refused():
    def function(values, ids):
        return strew.torch_scatter.scatter_sum(values, ids)

    with pytest.raises(strew.StrewError, match="TorchScript"):
        torch._C._create_graph_by_tracing(
            function, (torch.ones(2), IDS), lambda _: "", False, False
        )
