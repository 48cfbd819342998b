"""`strew.torch.export`"""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.onnx._constants import ONNX_DEFAULT_OPSET
from torch.onnx._internal.exporter._exportable_module import ExportableModule

from strew import files
from strew.backends.onnx.targets import export_target
from strew.errors import InputError, StrewError
from strew.rewriting import rewriter
from strew.runtime import ort
from strew.torch import comparing, complex_parts, eager, opsets, stand_ins, translation
from strew.torch.state import State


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

    A buffer `history` that one call updates and the next reads becomes the input `history` and
    the output `history_next`.
    """
    chosen = export_target(target)
    if not options.pop("dynamo", True):
        raise InputError("dynamo=False asks for the TorchScript exporter, which Strew does not use")
    opset = options.get("opset_version")
    options["opset_version"] = opsets.for_exporter(opset)
    if verify and opset and not ort.takes_opset(opset):
        raise InputError(
            f"ONNX Runtime does not take opset {opset}, so no operator of the export could be "
            "checked. Ask for an earlier opset_version, or pass verify=False"
        )
    program, state = _translate(model, args, options)
    state.drop_unread(program.model.graph)  # so that nothing is refused for its sake
    opsets.convert(program.model, opset or ONNX_DEFAULT_OPSET)
    rewriter.lower_calls(program.model, chosen, ort.Prober(program.model.opset_imports))
    state.settle(program.model)
    if verify or opset != options["opset_version"]:
        opsets.check(program.model)
    if verify and program.exported_program.example_inputs is not None:
        is_traced = isinstance(model, torch.export.ExportedProgram)
        comparing.compare(model.module() if is_traced else model, program, state)  # type: ignore[arg-type,operator]
    if f is not None:
        _save(program, f, options)
    return program  # type: ignore[no-any-return]


def _translate(model: Any, args: Any, options: dict[str, Any]) -> tuple[Any, State]:
    """The exporter's program, with placeholders for indexing. Most modules need one trace."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return _run_exporter(model, args, options, State({}))
    failure = None
    try:
        with stand_ins.watching(model):
            return _run_exporter(model, args, options, State({}))
    except stand_ins.LostUpdate:
        pass
    except torch.onnx.OnnxExporterError as error:
        failure = error
    # This runs the module, and so gives the plain cause where eager PyTorch fails too.
    found = stand_ins.find(model, _example(model, args, options.get("kwargs")))
    if failure and not found:
        raise failure
    with stand_ins.installed(model, found):
        return _run_exporter(model, args, options, State(found))


def _run_exporter(
    model: Any, args: Any, options: dict[str, Any], state: State
) -> tuple[Any, State]:
    ours = translation.deferring_table()
    table = ours | (options.get("custom_translation_table") or {})
    options = options | {"custom_translation_table": table}
    try:
        with complex_parts.translated_by(ours), state.exposed():
            return torch.onnx.export(model, args, **options), state
    except torch.onnx.OnnxExporterError as error:
        for cause in _causes(error):
            if isinstance(cause, StrewError):
                raise cause from None
        raise


def _example(model: Any, args: Any, kwargs: Any) -> eager.Inputs:
    """As torch.onnx.export reads its arguments."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if not args and not kwargs and isinstance(model, ExportableModule):
        args, kwargs = model.example_arguments()
    if not kwargs and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    return args, kwargs or {}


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
