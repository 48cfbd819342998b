"""Opens the programs of other frameworks, as plain ONNX."""

import os
from pathlib import Path

import onnx
import onnx_ir
import onnx_ir.passes.common

from strew.backends.onnx.targets import Target
from strew.errors import ModelError, StrewError
from strew.frontends.onnx.loading import MAX_DENSE_BYTES, ModelSource

_MARK = "strew.converted_from"

# A session and one-thread ONNX Runtime run such scatters in order. `optimize` repairs them.
_PLAIN = Target("plain", rows_race=False)


def as_onnx(source: ModelSource) -> ModelSource:
    """ONNX is given back as it is."""
    program = _program_at(Path(source)) if isinstance(source, str | os.PathLike) else None
    if program is None:
        return source
    return _converted(program, "OneFlow" if program.is_dir() else "Paddle")


def program_files(path: Path) -> list[Path]:
    """Every file of the Paddle or OneFlow program at this path. None for ONNX."""
    program = _program_at(path)
    if program is None:
        return []
    if program.is_dir():  # what a command wrote there earlier is no part of it
        found = (file for file in (*program.glob("*"), *program.glob("*/*")) if file.is_file())
        return [file for file in found if file.suffix.lower() not in (".onnx", ".npz")]
    suffixes = (".pdiparams", ".PDIPARAMS", ".pdiparams.info")
    return [program, *map(program.with_suffix, suffixes)]


def _program_at(path: Path) -> Path | None:
    """OneFlow's folder or Paddle's JSON file."""
    suffix = path.suffix.lower()
    if suffix in (".pdmodel", ".pdparams"):
        raise ModelError(
            f"{path} is not in Paddle's current format for programs. Load it in Paddle 3, save the "
            "model with paddle.jit.save, and give the .json file."
        )
    if path.is_dir():
        return path if (path / "model.mlir").exists() else _program_at(_program_in(path))
    if path.name == "model.mlir":
        return _program_at(path.parent)
    if suffix in (".json", ".pdiparams"):
        return path if suffix == ".json" else path.with_suffix(".json")
    # Paddle names a saved program without its extension.
    named = path.with_name(f"{path.name}.json")
    return named if not path.exists() and named.exists() else None


def is_converted(model: onnx_ir.Model) -> bool:
    return _MARK in model.metadata_props


def _program_in(folder: Path) -> Path:
    weights = [path for path in folder.glob("*.pdiparams") if path.with_suffix(".json").exists()]
    if len(weights) != 1:
        raise ModelError(
            f"{folder} is a folder without exactly one program. Give a Paddle program's .json "
            "file, or a folder that flow.save wrote for an nn.Graph that has run once."
        )
    return weights[0]


def _converted(path: Path, framework: str) -> onnx.ModelProto:
    try:
        return _convert(path, framework)
    except (StrewError, OSError):
        raise
    except Exception as error:  # a damaged file can put any value in any place
        raise ModelError(f"{path} is not a valid {framework} program: {error!r}") from error


def _convert(path: Path, framework: str) -> onnx.ModelProto:
    from strew.frontends.foreign import oneflow, paddle  # loaded here because few models need them
    from strew.rewriting import rewriter

    model = (paddle if framework == "Paddle" else oneflow).load(path)
    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight is not None) > MAX_DENSE_BYTES:
        raise ModelError(
            f"{path} has more than 2 GB of weights, which is the limit for {framework}"
        )
    rewriter.lower_calls(model, _PLAIN)
    onnx_ir.passes.common.RemoveUnusedNodesPass()(model)
    for node in rewriter.scatter_nodes(model.graph):  # so that none counts as repaired already
        node.name = (node.name or "").replace("strew", framework.lower())
        node.metadata_props.clear()
    model.metadata_props[_MARK] = framework
    return onnx_ir.serde.serialize_model(model)
