"""Keeps the child of a fork from waiting for threads that it does not have."""

import ctypes
import os
import weakref

# Objects whose destructors wait for their threads.
owners_of_threads: weakref.WeakSet[object] = weakref.WeakSet()


def _keep_owners() -> None:
    for owner in owners_of_threads:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_keep_owners)
