"""This module prints a command's result as one JSON value or as text, and progress to stderr.

Rich is imported only when something is drawn, which keeps start-up short.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import floor, log10
from operator import methodcaller
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    """Prints a value, which may hold pydantic models, as JSON."""
    dump = methodcaller("model_dump", mode="json")
    print(json.dumps(value, indent=2, allow_nan=False, default=dump))


def print_result(value: object, text: str, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        print(plain(text))


def print_list(
    items: Sequence[object],
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    if_empty: str,
    as_json: bool,
) -> None:
    """Prints the items as JSON, or else their rows as a table, or a message if there are none."""
    if as_json or not items:
        print_result(items, if_empty, as_json)
    else:
        print_table(headers, rows)


def plain(text: str) -> str:
    """Replaces the control characters in untrusted text, so that a terminal obeys none of it."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def figure(value: float | None, form: str = ".2f") -> str:
    """Formats a figure for a table's cell. One that was not measured is a dash, never 0.

    A sentence leaves such a figure out instead.
    """
    return "-" if value is None else format(value, form)


def money(amount: float | None) -> str:
    """Formats a cost as the console does: cents, or three significant digits of a small amount."""
    decimals = 2 - floor(log10(amount)) if amount and 0 < amount < 1 else 2
    return figure(amount, f",.{decimals}f")


def quantity(value: float) -> str:
    """Formats hours or gigabytes with two decimals, and never rounds a little down to none."""
    return "<0.01" if 0 < value < 0.005 else f"{value:,.2f}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Formats a count with its noun, such as `1 battle` or `1,200 battles`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(plain(title)) if title else None, box=box.SIMPLE_HEAD)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float, float | None], None]]:
    """Yields a thread-safe `update(label, done, total)`. The bar shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda label, done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label_column = TextColumn("{task.description}", markup=False)
    columns = (label_column, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda label, done, total: bar.update(
            task, description=plain(label), completed=done, total=total
        )
