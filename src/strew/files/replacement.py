"""Puts a new file in the place of a name. A file that the name was linked to stays as it is."""

import contextlib
import functools
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from strew.files import permissions


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends without an error."""
    with naming(path):
        if is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        partial = path.with_name(f".strew-{secrets.token_hex(6)}.partial")
        mode = path.stat().st_mode & 0o600 if path.exists() else 0o666
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as stream:
                yield stream
                stream.flush()
                seal(stream, [path])
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def seal(stream: BinaryIO, replaced: Iterable[Path]) -> None:
    """Make a finished file ready to take the place of those that exist."""
    permissions.inherit(stream.fileno(), [path for path in replaced if path.exists()])
    os.fsync(stream.fileno())


def is_stream(path: Path) -> bool:
    """A device or a pipe cannot be replaced, nor can /dev/stdout, wherever it leads."""
    if not path.exists():
        return False
    descriptors = Path("/dev/fd").resolve()
    while path.parent.resolve() != descriptors:
        if not path.is_symlink():
            return not path.is_file()
        path = path.parent / path.readlink()
    return True


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error names the user's file, and not a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
