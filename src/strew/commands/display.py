"""Terminal output. Names from a model are always shown as text, never read as markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

_console = Console(markup=False, emoji=False, highlight=False)


def _plain(text: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)


def say(text: str = "", style: str = "") -> None:
    _console.print(_plain(text, style), soft_wrap=True)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], spaced: bool = False
) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, leading=int(spaced))
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(_plain, row))
    _console.print(table)


def show_arrays(heading: str, arrays: Mapping[str, Any]) -> None:
    rows = (
        (name, str(a.dtype), str(list(a.shape)))
        if isinstance(a, np.ndarray)
        else (name, type(a).__name__, "")
        for name, a in arrays.items()
    )
    show_table([heading, "type", "shape"], rows)


def progress() -> Progress:
    # Redrawn only between measurements: a thread that redraws would disturb them.
    console = Console(stderr=True)
    return Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
