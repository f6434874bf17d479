"""Comparing what an environment needs with the packages that are there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envhub.hub.folders import host_paths
from envhub.hub.manifest import NEVER_FETCHED


@dataclass
class Needs:
    missing: list[Requirement] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)


def needs(wanted: Iterable[Requirement], pins: Mapping[str, str], added: Path | None = None) -> Needs:
    """What is lacking in the host's packages, with the folder `added` behind them."""
    found, host, seen, unread = Needs(), host_paths(), set(), list(wanted)
    while unread:
        requirement = unread.pop(0)
        name = canonicalize_name(requirement.name)
        if str(requirement) in seen or name in NEVER_FETCHED:
            continue
        seen.add(str(requirement))
        hosts = lookup(name, host)
        package = hosts or (lookup(name, [str(added)]) if added else None)
        if package is None:
            found.missing.append(requirement)
        elif hosts and requirement.url:
            found.conflicts.append(f"it needs its own {name}, and {package.version} is installed")
        elif not requirement.specifier.contains(package.version, prereleases=True):
            found.conflicts.append(f"it needs {name}{requirement.specifier}, and {package.version} is installed")
        elif pins.get(name, package.version) != package.version:
            found.conflicts.append(f"it is locked to {name}=={pins[name]}, and {package.version} is installed")
        elif requirement.extras or not hosts:  # The host's packages are trusted to suit each other.
            unread += requirements_of(package, requirement.extras)
    return found


def requirements_of(package: Distribution, extras: Iterable[str] = ()) -> list[Requirement]:
    """Those that apply on this platform, without their markers."""
    applying = []
    for requirement in map(Requirement, package.requires or ()):
        marker, requirement.marker = requirement.marker, None
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            applying.append(requirement)
    return applying


def lookup(name: str, paths: Sequence[str]) -> Distribution | None:
    return next(iter(distributions(name=name, path=list(paths))), None)


def versions(paths: Iterable[str | Path]) -> dict[str, str]:
    found: dict[str, str] = {}
    for package in distributions(path=list(map(str, paths))):
        metadata = package.metadata.json
        if "name" in metadata and "version" in metadata:
            found.setdefault(canonicalize_name(str(metadata["name"])), str(metadata["version"]))
    return dict(sorted(found.items()))
