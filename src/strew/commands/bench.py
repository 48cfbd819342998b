"""`strew bench`"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from strew.checking import comparison, timing
from strew.checking.dependence import Dependence
from strew.checking.samples import Feed, Sampler
from strew.checking.sizes import Scale
from strew.commands import arrays, display
from strew.errors import InputError, StrewError
from strew.frontends.onnx.loading import ModelSource, load_model
from strew.rewriting.importing import as_onnx
from strew.runtime import interface, ort, plan
from strew.runtime.session import Session

_SCALES = [
    Scale(updates=50_000, rows=5_000, batch=1, other=224),
    Scale(updates=50_000, rows=5_000, batch=1, other=64),
    Scale(updates=1_000, rows=100, batch=2, other=32),
    Scale(updates=8, rows=8, batch=8, other=8),
    Scale(updates=1, rows=1, batch=1, other=1),
]
_ROUNDS = 5


def bench_model(path: Path, inputs: Path | None, threads: int | None) -> None:
    model = as_onnx(path)
    session = Session(model, threads)
    feed = make_up(model, session) if inputs is None else arrays.read_feed(inputs, session.inputs)
    display.show_arrays("input" if inputs else "made-up input", feed)
    compare(model, session, feed)


def make_up(model: ModelSource, session: Session) -> Feed:
    sampler = Sampler(plan.read(load_model(model)))
    reason = sampler.obstacle or "they would be too large"
    for feed in sampler.attempts(_SCALES):
        try:
            session.run(None, feed)
        except StrewError as error:
            reason = f"the last try gave: {error}"
        else:
            return feed
    raise InputError(
        f"no valid inputs could be made up ({reason}); give some with --inputs FILE.npz"
    )


def compare(model: ModelSource, session: Session, feed: Mapping[str, Any]) -> None:
    """Time Strew beside ONNX Runtime. Fails if Strew's results are not the reference's."""
    feed = interface.accept_all(session.inputs, feed)
    ours = session.run(None, feed)
    contenders: dict[str, Callable[[], list[Any]]] = {"Strew": lambda: session.run(None, feed)}
    least = Dependence.of(plan.read(load_model(model))).tolerances()
    verdicts: dict[str, str | None] = {}
    with display.progress() as bar:
        task = bar.add_task("Checking", total=None)
        bar.refresh()
        try:
            reference = ort.reference(model)
            stock = ort.reference(model, session.threads)
            expected = reference.run(feed)
        except StrewError as error:
            display.say(f"Nothing to compare with: {error}", "yellow")
        else:
            contenders["ONNX Runtime"] = lambda: stock.run(feed)
            for name, results in (("Strew", ours), ("ONNX Runtime", stock.run(feed))):
                verdicts[name] = comparison.difference(
                    reference.output_names, expected, results, least
                )
        bar.update(task, description="Timing", total=_ROUNDS * len(contenders), refresh=True)
        seconds = timing.race(
            contenders, _ROUNDS, after_turn=lambda: bar.update(task, advance=1, refresh=True)
        )
    rows = [
        (name, f"{1000 * taken:,.3f}", (verdicts[name] or "match") if verdicts else "not compared")
        for name, taken in seconds.items()
    ]
    threads = f"{session.threads} thread{'s' * (session.threads > 1)}"
    display.show_table([threads, "ms a run", "results, against one-thread ONNX Runtime"], rows)
    if verdicts.get("Strew"):
        raise click.ClickException(f"the results differ: {verdicts['Strew']}")
    if verdicts:
        ratio = seconds["ONNX Runtime"] / seconds["Strew"]
        display.say(f"Strew runs at {ratio:.2f}x ONNX Runtime's speed.", "bold")
