"""Opens a new file to those who could use the one that it replaces, and to nobody else."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

_ACL = "system.posix_acl_access"


def inherit(descriptor: int, replaced: Sequence[Path]) -> None:
    """The first file gives the owners, and the mode is what all of them allow."""
    if not replaced:
        return
    first, mode = replaced[0].stat(), 0o777
    for owners in ((-1, first.st_gid), (first.st_uid, -1)):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, *owners)
    acl, group = _acl_of(replaced[0]), os.fstat(descriptor).st_gid
    for path in replaced:
        mode &= path.stat().st_mode
        if (_acl_of(path), path.stat().st_gid) != (acl, group):  # its group bits mean other people
            acl, mode = None, mode & ~stat.S_IRWXG
    if acl is not None and mode == stat.S_IMODE(first.st_mode):
        os.setxattr(descriptor, _ACL, acl)
    elif acl is not None:
        mode &= ~stat.S_IRWXG
    elif _acl_of(descriptor) is not None:  # the folder's default
        os.removexattr(descriptor, _ACL)
    if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:  # some file systems have no modes
        os.fchmod(descriptor, mode)


def _acl_of(file: Path | int) -> bytes | None:
    if hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):  # it has none, or its file system has none
            return os.getxattr(file, _ACL)
    return None
