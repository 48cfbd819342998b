"""Keeps a command's output apart from what it reads, and from what it prints."""

import contextlib
import os
import sys
from pathlib import Path

import click

from strew.files import references
from strew.frontends.onnx.loading import read_proto
from strew.optimizer.saving import check_spared
from strew.rewriting.importing import program_files

_STDOUT = 1


def check_output(output: Path, model: Path, inputs: Path | None, may_be_model: bool) -> None:
    """Before any work. Only an ONNX file can be replaced by its own optimized form."""
    if not output.exists():
        return
    if os.path.samestat(output.stat(), os.fstat(_STDOUT)):  # the report must stay out of the file
        click.get_current_context().with_resource(contextlib.redirect_stdout(sys.stderr))
    program = program_files(model)
    sources = {"the inputs": [inputs] if inputs else [], "part of the model": program}
    if not program:
        sources["the model"] = [] if may_be_model else [model]
        sources["the model's weights"] = [*references.weight_files(*read_proto(model))]
    check_spared(output, sources)
