"""`strew optimize`, `strew explain` and `strew verify`"""

import json
import textwrap
from pathlib import Path
from typing import Any

import click

from strew.backends.onnx.targets import TARGETS
from strew.commands import arrays, display
from strew.commands.outputs import check_output
from strew.errors import MismatchError
from strew.frontends.onnx.loading import ModelSource, load_model
from strew.optimizer import api, verification
from strew.optimizer.report import Report
from strew.optimizer.subjects import Subject
from strew.rewriting.importing import as_onnx
from strew.runtime import interface

_MAX_LOOP_LENGTH = 240


def optimize_model(
    model: Path, out: Path, inputs: Path | None, target: str, verify: bool, as_json: bool
) -> None:
    check_output(out, model, inputs, may_be_model=True)
    source = as_onnx(model)
    try:
        optimized = api.optimize(source, _feed(source, inputs), target, verify)
    except MismatchError as error:
        raise click.ClickException(f"{error}. Nothing was written.") from error
    optimized.save(out)
    report = optimized.report
    show_report(report, as_json)
    if not as_json:
        display.say(report.verification.detail, "" if report.verification.verified else "yellow")
        display.say(f"Wrote {out}")
    if report.remaining and not TARGETS[target].has_scatters:
        names = ", ".join(f"{scatter.operator} {scatter.node!r}" for scatter in report.remaining)
        raise click.ClickException(f"these scatters remain in {out}: {names}")


def explain_model(model: Path, target: str, as_json: bool) -> None:
    show_report(api.optimize(model, target=target, verify=False).report, as_json)


def verify_models(a: Path, b: Path, inputs: Path | None) -> None:
    source = as_onnx(a)
    first, second = Subject.of(str(a), source), Subject.of(str(b), b)
    result = verification.verify(first, second, _feed(source, inputs), is_rewrite=False)
    if not result.verified:
        raise click.ClickException(result.detail)
    display.say(result.detail)


def _feed(model: ModelSource, inputs: Path | None) -> dict[str, Any] | None:
    if inputs is None:
        return None
    return arrays.read_feed(inputs, interface.inputs_of(load_model(model)))


def show_report(report: Report, as_json: bool = False) -> None:
    if as_json:
        click.echo(json.dumps(report.to_dict(), indent=2))
        return
    if not report.scatters:
        display.say("The model has no scatter.")
        return
    rows = (
        (f"{s.operator} {s.node}", textwrap.shorten(s.loop, _MAX_LOOP_LENGTH), s.action)
        for s in report.scatters
    )
    display.show_table(["scatter", "means", "outcome"], rows, spaced=True)
    before, after = report.operators_before, report.operators_after
    counts = [(op, before.get(op, 0), after.get(op, 0)) for op in sorted({*before, *after})]
    counts = [row for row in counts if row[1] != row[2]]
    counts.append(("all nodes", sum(before.values()), sum(after.values())))
    display.show_table(["operator", "before", "after"], (list(map(str, row)) for row in counts))
    for scatter in report.scatters:
        for warning in scatter.warnings:
            display.say(f"Warning: {scatter.operator} {scatter.node!r}: {warning}", "yellow")
