"""Reads a model's inputs from a .npz file, and writes its outputs to one."""

import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from strew import files
from strew.errors import DTypeError, InputError
from strew.ir import dtypes
from strew.ir.dtypes import Array, DType
from strew.runtime.interface import Input


def read_feed(path: Path, inputs: Mapping[str, Input]) -> dict[str, Array]:
    """The arrays by name, in the model's types. Arrays saved without names go in order."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is not a .npz file, or is cut short") from error
    except RuntimeError as error:  # encrypted, or packed by a method that Python lacks
        raise InputError(f"{path} cannot be unpacked: {error}") from error
    except ValueError as error:
        raise InputError(f"{path} holds something other than plain arrays: {error}") from error
    required = [name for name, expected in inputs.items() if not expected.has_default]
    if list(arrays) == [f"arr_{k}" for k in range(len(required))] and arrays.keys().isdisjoint(
        inputs
    ):
        arrays = dict(zip(required, arrays.values(), strict=True))
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{path} holds {name!r}, which is not an array")
        if name in inputs and (dtype := inputs[name].dtype) is not None:
            arrays[name] = _without_loss(array, dtype)
    return arrays


def _without_loss(array: Array, dtype: DType) -> Array:
    """The array in this type if no value changes, and otherwise as it is, to be refused later."""
    if array.dtype.kind == "V" and not dtypes.is_native(dtype) and array.itemsize == dtype.itemsize:
        return array.view(dtype)  # how NumPy stores bfloat16 and the like
    if array.dtype == dtype or dtype.hasobject or array.dtype.kind not in "biuf":
        return array
    with warnings.catch_warnings(action="ignore"):
        converted = array.astype(dtype)
        same = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
    return converted if np.all(same | ((array != array) & (converted != converted))) else array


def write_results(path: Path, results: Mapping[str, Any]) -> None:
    # Not numpy.savez: it takes names as keyword arguments, so none can be "file".
    with files.replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, result in results.items():
            if not isinstance(result, np.ndarray):
                raise DTypeError(f"output {name!r} is not a tensor, so a .npz file cannot hold it")
            if not dtypes.is_native(result.dtype):
                result = result.view(f"V{result.itemsize}")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, result.astype(str) if result.dtype.hasobject else result)
