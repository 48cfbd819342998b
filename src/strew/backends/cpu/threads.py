"""A pool of native threads that run a kernel's tasks. It never touches the interpreter's lock.

The caller works too, and tasks are claimed one at a time, so a worker that wakes late costs
nothing. Each thread begins with its own share, whose data the last kernel left in its cache. A
caller that finds the pool busy runs all of its tasks itself. Which thread runs a task never changes
what the task computes.

A pool can borrow another library's OpenMP threads instead. Those spin for milliseconds after their
own work, and would otherwise hold the processors.
"""

import ctypes
import functools
import numbers
import os
import struct
from collections.abc import Callable, Sequence

import numpy as np

from strew import process
from strew.backends.cpu import dispatch, jit
from strew.backends.shared.actions import Job
from strew.errors import InputError

MAX_THREADS = 1024


_chosen: int | None = None
_starting = process.Lock()


def set_default_count(threads: int | None) -> None:
    global _chosen
    _chosen = None if threads is None else checked_count(threads)


def is_chosen() -> bool:
    return _chosen is not None


def default_count() -> int:
    """Unless it was set: the processors that this process may use, or fewer by OMP_NUM_THREADS."""
    if _chosen is not None:
        return _chosen
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limit = int(requested) if requested.isdecimal() and int(requested) else MAX_THREADS
    return min(available or 1, limit)


def checked_count(threads: int | None) -> int:
    if threads is None:
        return default_count()
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, got {threads!r}")
    return int(threads)


class Pool:
    """Get one from `pool`: its threads last as long as the process."""

    def __init__(self, threads: int, openmp: ctypes.CDLL | None = None) -> None:
        self.threads = threads
        self._state = np.zeros(dispatch.FIRST_WORKER + dispatch.WORKER_WORDS * threads, np.int64)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))  # workers read it to the very end
        self._address = self._state.ctypes.data
        self.reset()
        if openmp is not None:
            calls = (
                ctypes.cast(f, ctypes.c_void_p).value
                for f in (openmp.GOMP_parallel, openmp.omp_get_thread_num)
            )
            self._state[[dispatch.WORKERS, dispatch.START_TEAM, dispatch.MEMBER_NUMBER]] = np.array(
                [threads - 1, *calls]
            )

    def reset(self) -> None:
        """Begin with no workers and no borrowed ones, as the child of a fork must."""
        self._state[:] = 0
        self._state[dispatch.WORKERS] = 0 if self.threads == 1 else -1

    def job(self, kernel: jit.Compiled, integers: Sequence[int], tasks: int) -> Job:
        """A function that runs every task on its arguments, arrays. It gives nonzero for a fault.

        It holds the kernel, whose code would otherwise be freed.
        """
        words = _packer(len(integers))(self._address, kernel.address, tasks, *integers)
        return functools.partial(self._launch, words, kernel)

    @functools.cached_property
    def _launch(self) -> Job:
        return dispatch.launcher(functools.partial(_starting.call, self._start_workers))

    def rest(self) -> None:
        """Tell idle workers to sleep now: other threads are about to need the processors."""
        self._state[dispatch.LINGER] = 0

    def _start_workers(self) -> None:
        allocate_lock = dispatch.python_function("PyThread_allocate_lock", ctypes.c_void_p)
        acquire = dispatch.python_function(
            "PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int
        )
        start = dispatch.python_function(
            "PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
        )
        if self._state[dispatch.WORKERS] >= 0:
            return
        for worker in range(self.threads - 1):
            lock = allocate_lock()
            acquire(lock, 1)
            self._state[dispatch.FIRST_WORKER + dispatch.WORKER_WORDS * worker + dispatch.LOCK] = (
                lock
            )
        self._state[dispatch.WORKERS] = self.threads - 1
        for _ in range(self.threads - 1):
            # Where the system has no more threads to give, the others do the work.
            start(dispatch.worker(), self._address)


@functools.cache
def _packer(integers: int) -> Callable[..., bytes]:
    return struct.Struct(f"{dispatch.INTEGERS + integers}q").pack


_pools: dict[tuple[int, ctypes.CDLL | None], Pool] = {}


def pool(threads: int, openmp: ctypes.CDLL | None = None) -> Pool:
    key = threads, None if process.is_forked() else openmp  # OpenMP hangs after a fork
    return _pools.get(key) or _pools.setdefault(key, Pool(*key))


def _reset_pools() -> None:
    for inherited in _pools.values():
        inherited.reset()


os.register_at_fork(after_in_child=_reset_pools)
