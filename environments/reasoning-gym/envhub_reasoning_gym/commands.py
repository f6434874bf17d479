"""`envhub reasoning-gym ...`"""

from typing import Annotated

import typer

from envhub_reasoning_gym import catalogue

app = typer.Typer()


@app.callback()
def main() -> None:
    """The library's tasks."""


@app.command("list")
def list_tasks(part: Annotated[str, typer.Argument(help="Only names that hold this.")] = "") -> None:
    """Each task with its options and their defaults, or with the reason that it is refused."""
    found = {name: reason for name, reason in catalogue.refusals().items() if part.casefold() in name.casefold()}
    if not found:
        raise typer.BadParameter(f"No task's name holds {part!r}.")
    for name, reason in found.items():
        if reason:
            typer.echo(f"{name}: refused, as {reason}")
        else:
            options = ", ".join(f"{key}={value}" for key, value in catalogue.default_options(name).items())
            typer.echo(f"{name}: {options or 'no options'}")
