"""The lock: what is installed, exactly. Replacing this one file is what commits an install."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from envhub.errors import InputError
from envhub.files import replacing
from envhub.home import home
from envhub.hub.registry import Commit, Name, Sha256, VersionText, read_listing

FORMAT = 1
BUNDLED = "bundled"


class Locked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    version: VersionText
    registry: str | None = None
    """Its location."""
    source: str
    """`bundled`, `git+URL`, or a wheel: an HTTPS URL, or a path relative to the registry, or else to the lock.

    For another framework's package it is `BRIDGE:PACKAGE`, and `sha256` covers the package's files.
    """
    sha256: Sha256 | None = None
    """The wheel's. One built from git may differ between machines, so there the commit is what is verified."""
    commit: Commit | None = None
    isolated: bool = False
    """Whether that was asked for. A conflict isolates it in any case."""
    packages: dict[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*$")], VersionText] = {}
    """The dependencies that envhub installed for it."""

    @property
    def is_bundled(self) -> bool:
        return self.source == BUNDLED and self.registry is None

    @property
    def bridge(self) -> str | None:
        found = re.fullmatch(r"([a-z0-9-]+):[a-z0-9-]+", self.source)
        return found[1] if found and self.registry is None else None

    @model_validator(mode="after")
    def _pinned(self) -> Self:
        if not self.is_bundled and (not self.sha256 or (self.source.startswith("git+") and not self.commit)):
            raise ValueError("it needs its `sha256`, and a git source also its full `commit`")
        return self


def lock_file() -> Path:
    return home() / "envhub.lock"


def installed() -> dict[str, Locked]:
    return read_lock(lock_file()) if lock_file().exists() else {}


def installed_folder(entry: Locked) -> Path:
    """Where its wheel is unpacked."""
    return home() / "installed" / f"{entry.name}.{(entry.sha256 or '')[:16]}"


def read_lock(file: Path) -> dict[str, Locked]:
    found: dict[str, Locked] = {}
    for entry in read_listing(file, Locked, FORMAT):
        if found.setdefault(entry.name, entry) is not entry:
            raise InputError(f"{file} lists {entry.name} more than once. Keep one.")
    return found


def lock_text(entries: Iterable[Locked]) -> str:
    import tomlkit

    tables = [one.model_dump(exclude_defaults=True) for one in sorted(entries, key=lambda one: one.name)]
    return tomlkit.dumps({"format": FORMAT} | ({"environment": tables} if tables else {}))


def write_lock(file: Path, entries: Iterable[Locked]) -> None:
    with replacing(file) as out:
        out.write(lock_text(entries))
