"""Writes a file so that it is either complete or not there."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends without an error."""
    target = path.resolve()
    if target.exists() and not target.is_file():  # a device or a pipe cannot be replaced
        with target.open("wb") as stream:
            yield stream
        return
    partial = target.with_name(f".strew-{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_with_companions(path: Path) -> Iterator[Path]:
    """Where a library may write a file and others beside it. They move to `path` once complete."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(".partial", ".strew-", target.parent) as folder:
            staged = Path(folder, target.name)
            yield staged
            for written in sorted(staged.parent.iterdir(), key=staged.__eq__):
                with written.open("rb") as stream:
                    os.fsync(stream.fileno())
                written.replace(target.with_name(written.name))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
