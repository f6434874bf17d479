"""What a plugin's package says about itself. Reading it runs none of the plugin's code."""

from importlib.metadata import EntryPoint
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel, ConfigDict

from envhub.errors import InputError
from envhub.files import read_toml
from envhub.hub.registry import Entry
from envhub.validation import validate
from envhub.version import __version__

ENTRY_POINT_GROUP = "envhub.environments"
DISTRIBUTION = "envhub-rl"


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    version: str
    summary: str
    target: str
    """The entry point, as `module:Class`."""
    requires: tuple[str, ...]
    tags: tuple[str, ...] = ()
    source: Path | None = None
    """The folder of a bundled environment, which loads in place."""

    def dependencies(self) -> list[Requirement]:
        """What it needs on this platform, apart from envhub, which is checked and never fetched."""
        try:
            declared = [Requirement(text) for text in self.requires]
        except InvalidRequirement as error:
            raise InputError(f"{self.name} has a malformed requirement: {error}") from error
        others = []
        for requirement in declared:
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            if canonicalize_name(requirement.name) != DISTRIBUTION:
                others.append(requirement)
            elif not requirement.specifier.contains(__version__, prereleases=True):
                raise InputError(
                    f"{self.name} {self.version} needs envhub {requirement.specifier}, and this is {__version__}. "
                    "Upgrade the one that is behind."
                )
        return others


def from_source(entry: Entry) -> Manifest:
    file = entry.path / "pyproject.toml"
    project = read_toml(file).get("project", {})
    target = project.get("entry-points", {}).get(ENTRY_POINT_GROUP, {}).get(entry.name)
    if target is None:
        raise InputError(f"{file} has no entry point {entry.name!r} in the group {ENTRY_POINT_GROUP!r}.")
    fields = {
        "name": entry.name,
        "version": project.get("version"),
        "summary": project.get("description", ""),
        "target": target,
        "requires": project.get("dependencies", []),
        "tags": entry.tags,
        "source": entry.path,
    }
    return validate(Manifest, fields, str(file))


def from_entry_point(point: EntryPoint) -> Manifest:
    metadata = point.dist.metadata.json if point.dist else {}
    return Manifest(
        name=point.name,
        version=str(metadata.get("version", "0")),
        summary=str(metadata.get("summary", "")),
        target=point.value,
        requires=tuple(metadata.get("requires_dist", ())),
    )
