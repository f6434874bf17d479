"""The registries that a user has added, in order of priority, and what they hold."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from packaging.version import Version
from pydantic import BaseModel, ConfigDict, Field

from envhub.errors import EnvhubError, InputError, did_you_mean, newer_format
from envhub.files import MAX_TOML_BYTES, read_toml, replacing
from envhub.home import home
from envhub.hub.catalogue import bundled, catalogue
from envhub.hub.folders import exclusive
from envhub.hub.lock import BUNDLED
from envhub.hub.names import NAME_PATTERN
from envhub.hub.registry import FILE_NAME, Release, read_releases
from envhub.hub.sources.git import clone_branch
from envhub.hub.sources.https import download
from envhub.hub.sources.locations import Git, Https, Location, parse_location, within
from envhub.validation import validate

FORMAT = 1

log = logging.getLogger(__name__)


class Registry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=NAME_PATTERN)
    location: str
    token_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The name of the environment variable that holds its bearer token."""


class _Added(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: int = Field(ge=1)
    registry: list[Registry] = []


@dataclass(frozen=True)
class Opened:
    registry: Registry
    releases: list[Release]
    base: Path | Https
    """What its relative sources are relative to: a folder, or its own URL."""

    def versions_of(self, name: str) -> list[Release]:
        """The one to install by default comes first: the highest that is not a pre-release."""
        releases = (one for one in self.releases if one.name == name)
        return sorted(releases, key=lambda one: (not Version(one.version).is_prerelease, Version(one.version)))[::-1]


def added() -> list[Registry]:
    if not _file().exists():
        return []
    contents = read_toml(_file())
    if isinstance(found := contents.get("format"), int) and found > FORMAT:
        raise newer_format(_file(), found, FORMAT)
    return validate(_Added, contents, str(_file())).registry


def add(name: str, location: str, token_env: str | None, first: bool) -> Opened:
    """It is read first, so that a mistake shows now. One that is added again is replaced, or moved."""
    where = parse_location(location)
    new = validate(Registry, {"name": name, "location": str(where), "token_env": token_env}, "The registry")
    if name == BUNDLED or (token_env and not isinstance(where, Https)):
        raise InputError(f"{name!r} is taken." if name == BUNDLED else "Only an HTTPS registry takes --token-env.")
    with opened(new) as contents, exclusive():
        ranked = {one.name: one for one in added()} | {name: new}
        _save(sorted(ranked.values(), key=lambda one: not (first and one is new)))
    return contents


def remove(name: str) -> None:
    with exclusive():
        names = [one.name for one in added()]
        if name not in names:
            raise InputError(f"No registry named {name!r} was added.{did_you_mean(name, names)}")
        _save([one for one in added() if one.name != name])


def named(text: str) -> Registry:
    """One that was added, by its name or its location, or else any other location."""
    known = added()
    if found := next((one for one in known if one.name == text), None):
        return found
    if re.fullmatch(NAME_PATTERN, text) and not Path(text).exists():
        hint = did_you_mean(text, (one.name for one in known))
        raise InputError(f"No registry named {text!r} was added.{hint} Give its location, such as ./{FILE_NAME}.")
    location = str(parse_location(text))
    unnamed = Registry.model_construct(name=location, location=location)
    return next((one for one in known if one.location == location), unnamed)


def file_of(location: Location, clone: Path) -> Path:
    """The registry's file. A repository is cloned to `clone` first, and a URL is downloaded there."""
    if isinstance(location, Git):
        clone_branch(location, clone)
        return within(clone, location.subdirectory or ".") / FILE_NAME
    if isinstance(location, Https):
        return clone
    is_file = location.is_file() or (location.suffix and not location.is_dir())
    return location if is_file else location / FILE_NAME


@contextmanager
def opened(registry: Registry) -> Iterator[Opened]:
    location = parse_location(registry.location)
    with tempfile.TemporaryDirectory(prefix="envhub-") as scratch:
        file = file_of(location, Path(scratch, "registry"))
        if isinstance(location, Https):
            download(location, file, MAX_TOML_BYTES, registry.token_env)
        is_new = not file.exists() and (isinstance(location, Git) or (isinstance(location, Path) and location.is_dir()))
        releases = [] if is_new else read_releases(file, registry.location)
        yield Opened(registry, releases, location if isinstance(location, Https) else file.parent)


def search(words: Sequence[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """The environments that match every word, in order of priority, and the registries that could not be read."""
    rows = [_row(one.model_dump(), BUNDLED, [one.version]) for one in bundled().values()]
    unread = []
    for registry in added():
        try:
            with opened(registry) as contents:
                for releases in map(contents.versions_of, sorted({one.name for one in contents.releases})):
                    rows.append(_row(releases[0].model_dump(), registry.name, [one.version for one in releases]))
        except EnvhubError as error:
            log.warning("Skipping the registry %s. %s", registry.name, error)
            unread.append(registry.name)
    here, owners = catalogue(), {row["name"]: row["registry"] for row in reversed(rows)}
    for row in rows:
        row["installed"] = here[row["name"]].version if row["name"] in here else None
        row["hidden_by"] = None if owners[row["name"]] == row["registry"] else owners[row["name"]]

    def matches(row: dict[str, Any]) -> bool:
        text = " ".join([row["name"], row["summary"], *row["tags"]]).casefold()
        return all(word in text for word in " ".join(words).casefold().split())

    return list(filter(matches, rows)), unread


def _row(facts: dict[str, Any], registry: str, versions: list[str | None]) -> dict[str, Any]:
    shown = {key: facts[key] for key in ("name", "version", "summary", "tags")}
    return shown | {"registry": registry, "versions": versions}


def _file() -> Path:
    return home() / "registries.toml"


def _save(registries: list[Registry]) -> None:
    tables = [one.model_dump(exclude_none=True) for one in registries]
    with replacing(_file()) as file:
        file.write(tomlkit.dumps({"format": FORMAT, "registry": tables}))
