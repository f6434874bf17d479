"""The `export` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envhub.cli.options import AsJson
from envhub.cli.output import print_json, say


def export(
    run: Annotated[str, Argument(metavar="RUN[@STEP]", help="STEP may be best. By default, the latest.")],
    out: Annotated[Path | None, Option("--out", "-o", metavar="FOLDER", help="By default, ./RUN.")] = None,
    merge: Annotated[bool, Option("--merge", help="Write whole weights, and not a PEFT adapter.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a run's model for vLLM and transformers, with its chat template and a model card."""
    from envhub_trainer.runs.exporting import export as write

    done = write(run, out, merge)
    if as_json:
        print_json(asdict(done))
        return
    say(f"Wrote step {done.step} of {done.run} to {done.folder}, as {'whole weights' if merge else 'a PEFT adapter'}.")
    say(f"Serve it:  {done.serve}")
