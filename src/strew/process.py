"""Which process imported Strew."""

import os

_first = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _first
