"""Refuses an output that would take the place of something that the command reads."""

from pathlib import Path

from strew.files import references
from strew.frontends.onnx.loading import read_proto
from strew.optimizer.saving import check_spared
from strew.rewriting.importing import program_files


def check_output(output: Path, model: Path, inputs: Path | None, may_be_model: bool) -> None:
    """Before any work. Only an ONNX file can be replaced by its own optimized form."""
    if not output.exists():
        return
    program = program_files(model)
    sources = {"the inputs": [inputs] if inputs else [], "part of the model": program}
    if not program:
        sources["the model"] = [] if may_be_model else [model]
        sources["the model's weights"] = [*references.weight_files(*read_proto(model))]
    check_spared(output, sources)
