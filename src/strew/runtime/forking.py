"""Keeps a fork from copying a lock that another thread holds.

Sessions are built and run inside `gate`. A fork waits until no thread is inside.
"""

import ctypes
import os
import threading
import time
import weakref

# Its hook for a fork must be registered first, and so run last: a thread inside may need its lock.
import strew.backends.cpu.memory  # noqa: F401

# Time for ONNX Runtime's workers, which a finished run has just released, to fall asleep.
_SETTLING_SECONDS = 0.002


class _Gate:
    def __init__(self) -> None:
        self._entry = threading.Lock()
        self._inside: list[None] = []  # a counter whose steps are atomic
        self._was_used = False

    def __enter__(self) -> None:
        with self._entry:
            self._inside.append(None)
            self._was_used = True

    def __exit__(self, *_: object) -> None:
        self._inside.pop()

    def close(self) -> None:
        self._entry.acquire()
        while self._inside or self._was_used:
            self._was_used = bool(self._inside)
            time.sleep(_SETTLING_SECONDS)

    def open(self) -> None:
        self._entry.release()


gate = _Gate()

# Objects whose destructors wait for threads. A child process has none of those threads.
owners_of_threads: weakref.WeakSet[object] = weakref.WeakSet()


def _in_child() -> None:
    for owner in owners_of_threads:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    gate.open()


os.register_at_fork(before=gate.close, after_in_parent=gate.open, after_in_child=_in_child)
