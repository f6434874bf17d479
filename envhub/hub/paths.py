"""Environments that are named by the path of a folder, of one Python file, or of a file of examples."""

import os
import re
from pathlib import Path

from envhub.data.rows import is_table
from envhub.errors import InputError
from envhub.hub.manifest import Manifest, from_source


def is_path(reference: str) -> bool:
    """Whether it can only be a path. A bare word is a name first, and a folder if no environment has that name."""
    return bool(re.search(r"^[.~]|[/\\]|\.py(:\w*)?$", reference))


def from_path(reference: str) -> Manifest:
    """`FOLDER[:NAME]` or `FILE.py[:Class]`. None of its code runs, so a file's name is provisional."""
    path, chosen = split_path(reference)
    canonical = f"{path}:{chosen}" if chosen else str(path)
    if path.is_dir():
        if not (path / "pyproject.toml").is_file():
            example = next((file for file in sorted(path.glob("*.py")) if file.name[0] != "_"), path / "env.py")
            raise InputError(f"{path} has no pyproject.toml. Give a package's folder, or one file, such as {example}.")
        return from_source(path, chosen).model_copy(update={"path": canonical, "origin": "path"})
    if is_table(path.name) and not chosen:
        name, summary = re.sub(r"[^\w.-]+", "-", path.name), "A file of examples or logs"
        table = Manifest(name=name, version=None, summary=summary, target="envhub:FileEnv", requires=())
        return table.model_copy(update={"table": path, "path": canonical, "origin": "path"})
    if path.suffix != ".py":
        raise InputError(f"{path} is neither a folder nor a .py file, nor examples in CSV, JSONL, Excel or Parquet.")
    unknown = Manifest(name=path.stem, version=None, summary="", target=chosen or "", requires=())
    return unknown.model_copy(update={"source": path, "path": canonical, "origin": "path"})


def split_path(reference: str) -> tuple[Path, str | None]:
    """The absolute path, which exists, and what follows its colon."""
    choice = None if os.path.lexists(reference) else re.fullmatch(r"(.+):([\w-]+)", reference, re.DOTALL)
    text, chosen = choice.groups() if choice else (reference, None)
    try:
        return Path(text).expanduser().resolve(strict=True), chosen
    except (OSError, RuntimeError, ValueError):
        moved = " If it has moved, give its new path. `envhub verify` takes that as --env." if is_table(text) else ""
        raise InputError(f"There is no file or folder {text[:300]}.{moved}") from None
