"""`strew run`"""

from pathlib import Path

from strew.commands import arrays, display
from strew.commands.outputs import check_output
from strew.runtime.session import Session


def run_model(model: Path, inputs: Path | None, outputs: Path | None, threads: int | None) -> None:
    if outputs is not None:
        check_output(outputs, model, inputs, may_be_model=False)
    session = Session(model, threads)
    feed = {} if inputs is None else arrays.read_feed(inputs, session.inputs)
    names = [output.name for output in session.get_outputs()]
    results = dict(zip(names, session.run(None, feed), strict=True))
    if outputs is not None:
        arrays.write_results(outputs, results)
    display.show_arrays("output", results)
    display.say(
        f"Wrote {outputs}" if outputs else "Nothing was written: give --outputs to keep them."
    )
