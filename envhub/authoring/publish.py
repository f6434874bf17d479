"""Adding a version to a registry. What is checked is the wheel itself, so a file that it leaves out is noticed."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from filelock import FileLock
from packaging.version import Version

from envhub.authoring.check import check
from envhub.errors import EnvhubError, InputError
from envhub.files import MAX_TOML_BYTES, read_text, replacing
from envhub.hub.manifest import ENTRY_POINT_GROUP, Manifest
from envhub.hub.names import name_problem
from envhub.hub.paths import from_path
from envhub.hub.registry import FORMAT, Release, read_releases
from envhub.hub.sources import registries
from envhub.hub.sources.git import GitFailed, commit_and_push
from envhub.hub.sources.locations import Git, Https, parse_location, within
from envhub.hub.sources.wheels import Wheel, build_wheel
from envhub.validation import validate

_PUSHES = 4


@dataclass(frozen=True)
class Published:
    release: Release
    registry: str
    new: bool
    """False if the very same wheel was there already."""


def publish(path: str, registry: str, settings: Mapping[str, Any], tags: Sequence[str] = ()) -> Published:
    """`registry` is the name of one that was added, or a location. `settings` serve only the check."""
    location = parse_location(registries.named(registry).location)
    if isinstance(location, Https):
        raise InputError(f"{location} can only be read. Publish to the file or git repository that it is served from.")
    source = from_path(path)
    if source.source is None or source.file:
        raise InputError(f"{path} is one file, and only a package can be published. `envhub new` makes one.")
    if problem := name_problem(source.name):
        raise InputError(f"{problem}.")
    with tempfile.TemporaryDirectory(prefix="envhub-") as folder:
        scratch = Path(folder)
        wheel = build_wheel(source.source, scratch)
        manifest = next(one for one in wheel.environments if one.name == source.name)
        fields = manifest.model_dump(include={"name", "version", "summary"})
        fields |= {"tags": [*dict.fromkeys([*manifest.tags, *tags])], "sha256": wheel.sha256}
        release = validate(Release, fields | {"source": f"wheels/{manifest.name}/{wheel.file.name}"}, path)
        file = registries.file_of(location, scratch / "clone")
        if _is_there(release, file, str(location)):
            return Published(release, str(location), new=False)
        _check(wheel, manifest, settings, scratch / manifest.name, path)
        if isinstance(location, Git):
            return Published(release, str(location), _push(release, wheel, location, scratch))
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_name(f".{file.name}.lock")):
                return Published(release, str(location), bool(_add(release, wheel, file, str(location))))
        except OSError as error:
            raise InputError(f"Cannot write to {location}: {error.strerror}.") from error


def _check(wheel: Wheel, manifest: Manifest, settings: Mapping[str, Any], folder: Path, path: str) -> None:
    folder = folder.with_suffix(".unpacked")
    wheel.unpack(folder)
    project = {"version": manifest.version, "dependencies": list(manifest.requires)}
    points = {"entry-points": {ENTRY_POINT_GROUP: {manifest.name: manifest.target}}}
    (folder / "pyproject.toml").write_text(tomlkit.dumps({"project": project | points}), "utf-8")
    advice = f"If `envhub check {path}` passes, the wheel lacks a file: keep data inside the package's own folder."
    try:
        failures = check(str(folder), settings).failures
    except InputError as error:
        said = str(error).replace(str(folder), wheel.file.name)
        raise InputError(f"{manifest.name} was not published. {said}\n{advice}") from error
    if failures:
        lines = (f"  {one.rule}: {one.problem}\n    To mend it: {one.cure}" for one in failures)
        said = "\n".join(lines).replace(str(folder), wheel.file.name)
        raise EnvhubError(f"{manifest.name} was not published, as its wheel fails the check.\n{said}\n{advice}")


def _push(release: Release, wheel: Wheel, location: Git, scratch: Path) -> bool:
    """From a new clone each time, because someone else may have published meanwhile."""
    for attempt in range(1, _PUSHES + 1):
        clone = scratch / f"clone-{attempt}"
        written = _add(release, wheel, registries.file_of(location, clone), str(location))
        try:
            if written:
                commit_and_push(location, clone, written, f"Publish {release.name} {release.version}")
            break
        except GitFailed:
            if attempt == _PUSHES:
                raise
    return bool(written)


def _add(release: Release, wheel: Wheel, file: Path, shown: str) -> list[Path]:
    """The files that were written. The registry's comments and layout are kept."""
    if _is_there(release, file, shown):
        return []
    document = tomlkit.parse(read_text(file, MAX_TOML_BYTES) if _has_text(file) else f"format = {FORMAT}\n")
    if not document.get("environment"):
        document["environment"] = tomlkit.aot()
    document["environment"].append(release.model_dump(mode="json", exclude_defaults=True))
    text = tomlkit.dumps(document)
    if len(text.encode()) > MAX_TOML_BYTES:
        raise InputError(f"{shown} would be over the limit of {MAX_TOML_BYTES:,} bytes. Start another registry.")
    copy = within(file.parent, release.source)
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(wheel.file, copy)
    with replacing(file) as out:  # Last, so that the registry never names a wheel that is not whole.
        out.write(text)
    return [file, copy]


def _is_there(release: Release, file: Path, shown: str) -> bool:
    for other in read_releases(file, shown) if _has_text(file) else ():
        if other.name == release.name and Version(other.version) == Version(release.version):
            if other.sha256 != release.sha256:
                raise InputError(
                    f"{release.name} {other.version} is already in {shown}, with other contents, and a published "
                    "version never changes. Raise `version` in pyproject.toml."
                )
            return True
    return False


def _has_text(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0
