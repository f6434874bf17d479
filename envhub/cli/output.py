"""Printing results. Nothing here reads its text as markup."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from envhub.terminal import printable


def say(text: str = "") -> None:
    print(printable(text))


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=str, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int | None = None) -> None:
    """Columns from `numbers_from` on are aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        number = numbers_from is not None and index >= numbers_from
        table.add_column(Text(printable(header)), justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 400).print(table)


@contextmanager
def plugins_on_stderr() -> Iterator[None]:
    """Environments may print, and stdout is kept for the result."""
    with redirect_stdout(sys.stderr):
        yield
