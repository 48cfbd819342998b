"""The `strew` command. Each subcommand imports what it needs, so that `--help` is quick."""

import contextlib
import gc
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from strew.backends.onnx.targets import TARGETS
from strew.errors import StrewError

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MODEL = click.Path(exists=True, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)

_model = click.argument("model", type=_MODEL)
_threads = click.option(
    "--threads", type=click.IntRange(min=1), help="Threads to use.  [default: all processors]"
)
_optional_inputs = click.option(
    "--inputs", type=_EXISTING_FILE, help="A .npz file of inputs.  [default: made up]"
)
_target = click.option(
    "--target",
    type=click.Choice(list(TARGETS)),
    default="onnxruntime",
    show_default=True,
    help="What will run the result.",
)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    """Libraries are no garbage. Walking them again and again takes a third of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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
    # As for Ctrl-C, so that a file that is being written is removed.
    for fatal in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(fatal) is signal.SIG_DFL:  # nohup ignores one
            signal.signal(fatal, lambda number, _: sys.exit(128 + number))


@main.command()
@_model
@click.option("--inputs", type=_EXISTING_FILE, help="A .npz file with an array for each input.")
@click.option("--outputs", type=_NEW_FILE, help="The .npz file to write the results to.")
@_threads
def run(model: Path, inputs: Path | None, outputs: Path | None, threads: int | None) -> None:
    """Run a model once: an ONNX file, a Paddle .json file or a OneFlow folder."""
    with _loading():
        from strew.commands.run import run_model
    run_model(model, inputs, outputs, threads)


@main.command()
@_model
@_optional_inputs
@_threads
def bench(model: Path, inputs: Path | None, threads: int | None) -> None:
    """Time a model in Strew and in ONNX Runtime, and compare the results."""
    with _loading():
        from strew.commands.bench import bench_model
    bench_model(model, inputs, threads)


@main.command()
@_model
@click.argument("out", type=_NEW_FILE)
@_optional_inputs
@_target
@click.option("--verify/--no-verify", default=True, help="Compare the result with the original.")
@_as_json
def optimize(
    model: Path, out: Path, inputs: Path | None, target: str, verify: bool, as_json: bool
) -> None:
    """Write standard ONNX without the needless scatters, and with the racy ones repaired."""
    with _loading():
        from strew.commands.optimize import optimize_model
    optimize_model(model, out, inputs, target, verify, as_json)


@main.command()
@_model
@_target
@_as_json
def explain(model: Path, target: str, as_json: bool) -> None:
    """Show each scatter as the loop that it means, and what `optimize` would do with it."""
    with _loading():
        from strew.commands.optimize import explain_model
    explain_model(model, target, as_json)


@main.command()
@click.argument("a", type=_MODEL)
@click.argument("b", type=_MODEL)
@_optional_inputs
def verify(a: Path, b: Path, inputs: Path | None) -> None:
    """Check that model B computes what model A does, at several sizes."""
    with _loading():
        from strew.commands.optimize import verify_models
    verify_models(a, b, inputs)


@main.command()
def demo() -> None:
    """Run and optimize a small graph network, beside ONNX Runtime."""
    with _loading():
        from strew.commands.demo import run_demo
    run_demo()
