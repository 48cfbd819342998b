"""The `strew` command. Each subcommand imports what it needs, so that `--help` is quick."""

from pathlib import Path
from typing import Any

import click

from strew.errors import StrewError

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)

_model = click.argument("model", type=_EXISTING_FILE)
_threads = click.option(
    "--threads", type=click.IntRange(min=1), help="Threads to use.  [default: all processors]"
)
_optional_inputs = click.option(
    "--inputs", type=_EXISTING_FILE, help="A .npz file of inputs.  [default: made up]"
)


class _Group(click.Group):
    """Reports the errors that a user can fix in one line."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (StrewError, MemoryError) as error:
            raise click.ClickException(str(error) or "out of memory") from error
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{where}{error.strerror or error}") from error


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="strew")
def main() -> None:
    """Strew compiles tensor indexing: scatter, gather, slice assignment and segment reduction."""


@main.command()
@_model
@click.option("--inputs", type=_EXISTING_FILE, help="A .npz file with an array for each input.")
@click.option("--outputs", type=_NEW_FILE, help="The .npz file to write the results to.")
@_threads
def run(model: Path, inputs: Path | None, outputs: Path | None, threads: int | None) -> None:
    """Run an ONNX model once."""
    from strew.commands.run import run_model

    run_model(model, inputs, outputs, threads)


@main.command()
@_model
@_optional_inputs
@_threads
def bench(model: Path, inputs: Path | None, threads: int | None) -> None:
    """Time an ONNX model in Strew and in ONNX Runtime, and compare the results."""
    from strew.commands.bench import bench_model

    bench_model(model, inputs, threads)


@main.command()
def demo() -> None:
    """Run a small graph network beside ONNX Runtime."""
    from strew.commands.demo import run_demo

    run_demo()
