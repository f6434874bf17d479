"""The commands that choose and search registries."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from envhub.cli.options import AsJson
from envhub.cli.output import print_json, print_table, say

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def registry(context: typer.Context, as_json: AsJson = False) -> None:
    """List, add and remove registries."""
    if context.invoked_subcommand is None:
        list_all(as_json)


@app.command("list")
def list_all(as_json: AsJson = False) -> None:
    """List the registries, in order of priority."""
    from envhub.hub.sources.registries import added

    if as_json:
        print_json({"registries": [one.model_dump() for one in added()]})
    else:
        rows = [[one.name, one.location] for one in added()]
        print_table(["name", "location"], [["bundled", "(comes with envhub)"], *rows])


@app.command()
def add(
    name: Annotated[str, Argument(help="Yours to choose.")],
    location: Annotated[str, Argument(help="A TOML file or its folder, an HTTPS URL, or git+URL[@BRANCH].")],
    first: Annotated[bool, Option("--first", help="Put it before the others that you added.")] = False,
    token_env: Annotated[str | None, Option(metavar="VARIABLE", help="Holds an HTTPS bearer token.")] = None,
) -> None:
    """Add a registry, after those that are there."""
    from envhub.hub.sources import registries

    count = len({one.name for one in registries.add(name, location, token_env, first).releases})
    say(f"Added {name}, which holds {count} environment{'' if count == 1 else 's'}. `envhub search` lists them.")


@app.command()
def remove(name: str) -> None:
    """Forget a registry. What was installed from it stays."""
    from envhub.hub.sources import registries

    registries.remove(name)
    say(f"Removed the registry {name}.")


def search(
    words: Annotated[list[str] | None, Argument(metavar="[WORD]...", help="In a name, a summary or a tag.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find environments in all your registries."""
    from envhub.hub.sources import registries

    rows, unread = registries.search(words or [])
    if as_json:
        print_json({"environments": rows, "unread": unread})
    elif rows:
        cells = ([row["name"], row["version"] or "", row["registry"], _status(row), row["summary"]] for row in rows)
        print_table(["name", "version", "registry", "status", "summary"], cells)
    else:
        say("Nothing matches. `envhub search` alone lists everything, and `envhub registry add` adds a registry.")


def _status(row: dict[str, Any]) -> str:
    if row["hidden_by"]:
        return f"hidden by {row['hidden_by']}"
    if row["installed"] is None:
        return ""
    return "installed" if row["installed"] == row["version"] else f"{row['installed']} installed"
