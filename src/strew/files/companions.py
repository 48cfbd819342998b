"""Replaces an ONNX model together with its data file.

No two files can be renamed at once. So a data file gets a name only while no model refers to it,
and whenever the work stops, the model on disk has its own weights.
"""

import contextlib
import fcntl
import filecmp
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx

from strew.files import references
from strew.files.replacement import is_stream, naming, replacing, seal

# Where nothing will be overwritten, larger files are not worth searching for a missing file's name.
_QUICK_SEARCH_BYTES = 2**25


@contextlib.contextmanager
def replacing_with_companions(path: Path, spared: Collection[Path] = ()) -> Iterator[Path]:
    """Where to write a model, with any weights in NAME.data. They move to `path` once complete.

    `spared` are weight files, with links resolved, that a model elsewhere still reads.
    """
    parent = None if is_stream(path) else path.parent
    with naming(path), tempfile.TemporaryDirectory(".partial", ".strew-", parent) as folder:
        staged = Path(folder, path.name)
        yield staged
        data, encoding = Path(f"{staged}.data"), references.format_of(staged)
        proto = onnx.load(staged, encoding, False) if data.exists() else onnx.ModelProto()
        has_data = bool(references.stored_tensors(proto))
        if parent is None:
            if has_data:  # a stream has no place beside it
                onnx.save(onnx.load(staged, encoding), staged, encoding)
            with staged.open("rb") as source, replacing(path) as stream:
                shutil.copyfileobj(source, stream)
        elif has_data:
            with _locked(parent):
                _install(proto, encoding, data, parent.resolve() / path.name, spared)
        else:
            _seal(staged, path)
            staged.replace(path)


def _install(
    proto: onnx.ModelProto, encoding: str | None, data: Path, path: Path, spared: Collection[Path]
) -> None:
    earlier = references.files_used_by(path, f"{path.name}.")
    others = {*spared, *_used_by_others(path, is_thorough=bool(earlier))}
    numbered = re.compile(rf"{re.escape(str(path))}(\.\d+)?\.data")
    # The model behind a link lives on, and so must its weights.
    own = {p for p in earlier - others if numbered.fullmatch(str(p)) and not path.is_symlink()}

    def is_free(name: Path) -> bool:
        return not os.path.lexists(name) and name not in earlier and name not in others

    def is_ready(name: Path) -> bool:
        is_plain = name.is_file() and not name.is_symlink() and name.stat().st_nlink == 1
        is_ours = name in earlier or name not in others
        return is_plain and is_ours and os.access(name, os.R_OK) and filecmp.cmp(name, data, False)

    final = next(name for name in _names(path) if name in own or is_free(name) or is_ready(name))
    keeps_data = is_ready(final)
    # While its usual name is in use, the model reads the new weights under a spare one.
    is_in_use = final in own and not keeps_data
    steps = [next(filter(is_free, _names(path))), final] if is_in_use else [final]
    replaced = [*sorted(earlier), path]
    _seal(final if keeps_data and final in own else data, *replaced)
    models = {name: Path(f"{data}.{k}") for k, name in enumerate(steps)}
    for name, model in models.items():
        for entry in references.locations(proto):
            entry.value = name.name
        onnx.save(proto, model, encoding)
        _seal(model, path)
    try:
        if not keeps_data:
            data.replace(steps[0])
        models[steps[0]].replace(path)
        if is_in_use:
            _duplicate(steps[0], data)
            data.replace(final)
            models[final].replace(path)
    finally:
        reached = [name for name, model in models.items() if not model.exists()]
        made = set() if keeps_data else {steps[0]}
        for name in (own | made) - {reached[-1]} if reached else made:
            name.unlink(missing_ok=True)


def _names(path: Path) -> Iterator[Path]:
    yield Path(f"{path}.data")
    yield from (Path(f"{path}.{k}.data") for k in itertools.count(1))


def _used_by_others(path: Path, is_thorough: bool) -> Iterator[Path]:
    """The files that the rest of the folder relies on, such as a backup of the model."""
    max_bytes = references.MAX_MODEL_BYTES if is_thorough else _QUICK_SEARCH_BYTES
    for other in path.parent.iterdir():
        if other != path and (target := other.resolve()) != path:
            if target != other:
                yield target
            yield from references.files_used_by(other, f"{path.name}.", max_bytes)


def _seal(file: Path, *replaced: Path) -> None:
    with file.open("rb") as stream:
        seal(stream, replaced)


def _duplicate(file: Path, twin: Path) -> None:
    try:
        twin.hardlink_to(file)
    except OSError:  # the file system has no links
        shutil.copyfile(file, twin)
        _seal(twin, file)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two saves at once must not pick the same free name."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
