"""What the user sees while the harness works: bars on a terminal, plain lines anywhere else.

rich is imported where it is used, since `validate` and `check` need none and should answer at once.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fractalbench.harness.terminal.text import printable

Listener = Callable[[Mapping[str, Any]], None]
_PLAIN_INTERVAL_S = 30


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


def say_rows(rows: Iterable[tuple[str, str]]) -> None:
    for name, text in rows:
        say(f"{name:<14}{text}")


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # On a narrow terminal a cell folds, since a number cut short would be another number.
    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 400).print(table)


def say_titled_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    say(title)
    say_table(header, rows)
    say()


@contextmanager
def _plain(title: str) -> Iterator[Listener]:
    said_at = time.monotonic()

    def listen(event: Mapping[str, Any]) -> None:
        nonlocal said_at
        if "note" in event:
            say(f"{title}: {event['note']}")
        elif event.get("total") and time.monotonic() - said_at > _PLAIN_INTERVAL_S:
            say(f"{title}: {event.get('stage')}, {event.get('done')} of {event['total']}")
        else:
            return
        said_at = time.monotonic()

    yield listen


@contextmanager
def _bar(title: str) -> Iterator[Listener]:
    from rich import progress
    from rich.text import Text

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, transient=True, refresh_per_second=4) as bars:
        stage = None
        task = bars.add_task(printable(title), total=None)

        def listen(event: Mapping[str, Any]) -> None:
            nonlocal stage, task
            if "note" in event:
                bars.console.print(Text(printable(f"{title}: {event['note']}")))
                return
            if event.get("stage") != stage:
                stage = event.get("stage")
                bars.remove_task(task)
                task = bars.add_task(printable(f"{title}: {stage}"), total=event.get("total") or None)
            bars.update(task, completed=event.get("done"))

        yield listen


@contextmanager
def following(title: str) -> Iterator[Listener]:
    """Shows one job's progress."""
    with (_bar if sys.stdout.isatty() else _plain)(title) as listener:
        yield listener
