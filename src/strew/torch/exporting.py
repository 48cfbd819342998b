"""`strew.torch.export`"""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from strew import files
from strew.backends.onnx.builder import MIN_OPSET
from strew.backends.onnx.targets import export_target
from strew.errors import InputError, StrewError
from strew.rewriting import rewriter
from strew.runtime import ort
from strew.torch import comparing, complex_parts, eager, translation


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    f: str | os.PathLike[str] | io.BytesIO | None = None,
    *,
    verify: bool = True,
    target: str = "onnxruntime",
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export`, with its arguments, and with all indexing translated by Strew.

    With `verify`, the result is compared with eager PyTorch on the example inputs before anything
    is written, and a difference raises `MismatchError`. `target` is as for `strew.optimize`.
    """
    chosen = export_target(target)
    if not options.pop("dynamo", True):
        raise InputError("dynamo=False asks for the TorchScript exporter, which Strew does not use")
    if (options.get("opset_version") or MIN_OPSET) < MIN_OPSET:
        raise InputError(
            f"opset_version must be {MIN_OPSET} or later, got {options['opset_version']}"
        )
    ours = translation.deferring_table()
    options["custom_translation_table"] = ours | (options.get("custom_translation_table") or {})
    try:
        with complex_parts.translated_by(ours):
            program = torch.onnx.export(model, args, **options)
    except torch.onnx.OnnxExporterError as error:
        _explain(error, model, args, options.get("kwargs"))
        raise
    assert program is not None
    rewriter.lower_calls(program.model, chosen, ort.Prober(program.model.opset_imports))
    if verify and program.exported_program.example_inputs is not None:  # type: ignore[union-attr]
        is_traced = isinstance(model, torch.export.ExportedProgram)
        comparing.compare(model.module() if is_traced else model, program)  # type: ignore[arg-type,operator]
    if f is not None:
        _save(program, f, options)
    return program


def _explain(error: BaseException, model: Any, args: Any, kwargs: Any) -> None:
    """Raise the plain cause of a failed export, if it lies in the program and not the exporter."""
    for cause in _causes(error):
        if isinstance(cause, StrewError):
            raise cause from None
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if not kwargs and args and isinstance(args[-1], dict):  # as torch.onnx.export reads them
        args, kwargs = args[:-1], args[-1]
    is_eager = isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    if is_eager and (args or kwargs):
        eager.run(model, (args, kwargs or {}), lambda _: True)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _save(
    program: torch.onnx.ONNXProgram, f: str | os.PathLike[str] | io.BytesIO, options: dict[str, Any]
) -> None:
    if not isinstance(f, str | os.PathLike):
        f.write(program.model_proto.SerializeToString())
        return
    with files.replacing_with_companions(Path(f)) as path:
        program.save(
            path,
            include_initializers=options.get("export_params", True),
            keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
            external_data=options.get("external_data", True),
        )
