"""The `leaderboard` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envhub.cli.options import AsJson
from envhub.cli.output import plugins_on_stderr, print_table, say
from envhub.errors import InputError

_FORMATS = {"markdown": "markdown", "md": "markdown", "csv": "csv", "json": "json"}


def leaderboard(
    env: Annotated[str | None, Argument(metavar="[ENV]", help="By default all, with a view across them.")] = None,
    form: Annotated[str | None, Option("--format", help="markdown, csv or json.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A file, whose ending may give the format.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the results that took the same test."""
    from envhub.evaluation import tables
    from envhub.evaluation.leaderboard import REPLAY_LIMIT, boards
    from envhub.evaluation.references import for_boards
    from envhub.files import replacing
    from envhub.hub.catalogue import find
    from envhub.hub.loading import name_of
    from envhub.store.database import Store

    wanted = "json" if as_json else form or (output.suffix.removeprefix(".") if output else None)
    if wanted is not None and wanted.lower() not in _FORMATS:
        raise InputError(f"Cannot write the format {wanted!r}. Give --format markdown, csv or json.")
    with Store() as store, plugins_on_stderr():
        ranked = boards(for_boards(store, env and name_of(env)))
    if env and not ranked:
        find(env)
    if wanted is None:
        for table in tables.tables(ranked, with_overview=env is None):
            say(f"{table.title}\n")
            print_table(table.headers, table.rows)
            say()
        if ranked:
            say(REPLAY_LIMIT)
        if all(board.only_references for board in ranked):
            say(f"No results {'of your own ' * bool(ranked)}yet. Try: envhub eval {env or 'ENV'} --model MODEL")
        return
    text = {
        "markdown": lambda: tables.as_markdown(tables.tables(ranked, with_overview=env is None)),
        "csv": lambda: tables.as_csv(ranked),
        "json": lambda: json.dumps(tables.as_json(ranked), indent=2) + "\n",
    }[_FORMATS[wanted.lower()]]()
    if output is None:
        say(text.replace("\r\n", "\n").removesuffix("\n"))
    else:
        with replacing(output) as file:
            file.write(text)
