"""What every command prints: results on stdout, everything else on stderr."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table


class _Messages(Console):
    def on_broken_pipe(self) -> None:
        """The work goes on when nobody reads its messages any more."""
        self.quiet = True
        discard(sys.stderr)


# Markup is off so that brackets in a path or a report stay text.
out = Console(markup=False, highlight=False, emoji=False)
err = _Messages(markup=False, highlight=False, emoji=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


def discard(stream: TextIO) -> None:
    """Send the rest of a stream that cannot be written nowhere, or it would fail again as Python exits."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def note(message: str, style: str | None = None) -> None:
    err.print(message, style=style, soft_wrap=True)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    from ctvlp.core.formatting import format_number

    table = Table(title=title)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(format_number(cell) if isinstance(cell, float) else str(cell) for cell in row))
    out.print(table)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a ``(done, total)`` callback that draws a bar."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=err, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=None, visible=False)
        yield lambda done, total: progress.update(task, completed=done, total=total, visible=True)
