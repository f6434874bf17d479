"""Installing another framework's package from a package index, to be played through a bridge."""

from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from envhub.errors import EnvhubError, InputError
from envhub.hashing import digest
from envhub.home import home_folder
from envhub.hub import bridges, folders
from envhub.hub.identity import file_hashes
from envhub.hub.lock import Locked, installed_folder
from envhub.hub.manifest import Manifest
from envhub.hub.paths import is_path
from envhub.hub.runtime.uv import pip_install


@dataclass(frozen=True)
class Guest:
    """A package to fetch. Nothing is downloaded before the user agrees, since building it may run its code."""

    bridge: Manifest
    requirement: Requirement
    sha256: str | None = None
    """What a lock expects of its files."""


def requested_guest(bridge: Manifest, target: str) -> Guest:
    """Read `NAME[@VERSION]`."""
    if is_path(target) or not bridges.takes_packages(bridge):
        raise InputError(
            f"That needs no install: give {bridge.name}:{target} itself to `envhub eval` or `envhub train`."
        )
    try:
        return Guest(bridge, Requirement(target.replace("@", "==")))
    except InvalidRequirement:
        raise InputError(f"Name a package, as in {bridge.name}:NAME or {bridge.name}:NAME@1.2.0.") from None


def place_guest(guest: Guest) -> tuple[Manifest, Locked]:
    """Put its own files in place. They are not yet in the lock."""
    with folders.staging() as staged:
        pip_install([guest.requirement], staged, f"Could not fetch {guest.requirement}:", dependencies=False)
        if (package := bridges.unpacked_guest(staged)) is None:
            raise EnvhubError(f"{guest.requirement} installed nothing.")
        manifest = bridges.from_unpacked(guest.bridge, staged, package)
        source, sha256 = f"{guest.bridge.name}:{manifest.argument}", _hash_of_files(staged)
        if guest.sha256 not in (None, sha256):
            raise InputError(f"{guest.requirement} has other files than the lock expects. Nothing was installed.")
        entry = Locked(name=manifest.name, version=package.version, source=source, sha256=sha256, isolated=True)
        folder = folders.settle(staged, home_folder("installed") / installed_folder(entry).name)
    return bridges.with_pins(manifest.model_copy(update={"guest": folder})), entry


def _hash_of_files(folder: Path) -> str:
    """Leave out the scripts and the metadata, which differ between machines."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    own = (name for name in files if not name.startswith(("bin/", "Scripts/", ".")) and ".dist-info/" not in name)
    return digest(file_hashes({name: files[name] for name in own}))
