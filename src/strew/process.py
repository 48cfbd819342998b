"""Keeps forks and Ctrl-C from leaving a lock held, or a library half way through its work."""

import _thread
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_first = os.getpid()
# Time for ONNX Runtime's workers, which a finished run has just released, to fall asleep.
_SETTLING_SECONDS = 0.002
_forking: set[int] = set()  # the threads that are about to fork
_was_busy = False


def is_forked() -> bool:
    return os.getpid() != _first


class Lock:
    """A lock that Ctrl-C cannot leave held, and that is free in the child of a fork."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()  # it knows its owner, so no other thread can release it

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        # A `with` block can be interrupted after it has the lock and before it is entered.
        lock = self._lock
        try:
            lock.acquire()
            return function(*args)
        finally:
            try:  # noqa: SIM105  (a call of Python code could be interrupted too)
                lock.release()
            except RuntimeError:  # interrupted while it waited
                pass


def unforked[T](function: Callable[..., T], *args: Any) -> T:
    """Calls a function. A fork waits for it, since libraries hold locks while they work.

    A thread's stack says whether it is in here. A count could be left wrong by Ctrl-C.
    """
    while True:
        try:
            return _inside(function, args)
        except _Forking:
            time.sleep(_SETTLING_SECONDS)


def uninterrupted[T](function: Callable[..., T], *args: Any) -> T:
    """Like `unforked`, and Ctrl-C only ends the wait. Python raises it in the main thread alone."""
    if threading.current_thread() is not threading.main_thread():
        return unforked(function, *args)
    outcomes: queue.SimpleQueue[tuple[T, BaseException | None]] = queue.SimpleQueue()
    _thread.start_new_thread(_aside, (function, args, outcomes))  # Thread.start holds a lock
    result, error = outcomes.get()
    if error is not None:
        raise error
    return result


def _aside(function: Callable[..., Any], args: tuple[Any, ...], outcomes: Any) -> None:
    try:
        outcomes.put((function(*args), None))
    except BaseException as error:
        outcomes.put((None, error))


class _Forking(Exception):
    pass


def _inside[T](function: Callable[..., T], args: tuple[Any, ...]) -> T:
    global _was_busy
    if _forking and not _is_inside(sys._getframe(1)):  # a nested call is being waited for
        raise _Forking
    _was_busy = True
    return function(*args)


def _is_inside(frame: Any) -> bool:
    while frame is not None and frame.f_code not in (_inside.__code__, _aside.__code__):
        frame = frame.f_back
    return frame is not None


def _before_fork() -> None:
    global _was_busy
    _forking.add(threading.get_ident())
    while True:
        others = (top for thread, top in sys._current_frames().items() if thread not in _forking)
        is_busy = any(map(_is_inside, others))
        if not (is_busy or _was_busy):
            return
        _was_busy = is_busy
        time.sleep(_SETTLING_SECONDS)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _forking.discard(threading.get_ident()),
    after_in_child=_forking.clear,
)
