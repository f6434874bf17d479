"""Calling uv, which never gets to fetch envhub."""

import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from envhub.errors import EnvhubError, redact
from envhub.hub.manifest import NEVER_FETCHED

_SHOWN_CHARACTERS = 4000


def run_uv(arguments: Iterable[object], scratch: Path, failure: str) -> None:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--color", "never", "--no-progress", *map(str, arguments)]
    done = subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = redact((done.stdout + done.stderr).decode(errors="replace").strip())
        raise EnvhubError(f"{failure}\n{said[-_SHOWN_CHARACTERS:]}")


def pip_install(
    wanted: Iterable[object],
    into: Path,
    failure: str,
    *,
    python: Path | None = None,
    pins: Mapping[str, str] | None = None,
    leaving_out: Iterable[str] = (),
    dependencies: bool = True,
) -> None:
    """`into` is a staged folder, or the staged venv of `python`."""
    (into.parent / "pins.txt").write_text("".join(f"{name}=={version}\n" for name, version in (pins or {}).items()))
    (into.parent / "excluded.txt").write_text("\n".join([*NEVER_FETCHED, *leaving_out]))
    where = ["--python", python] if python else ["--python", sys.executable, "--target", into]
    # uv splits these two options at spaces, so they get names relative to the scratch folder.
    limits = ["--constraints", "pins.txt", "--excludes", "excluded.txt"] if dependencies else ["--no-deps"]
    run_uv(["pip", "install", "--quiet", *where, *limits, "--", *wanted], into.parent, failure)
