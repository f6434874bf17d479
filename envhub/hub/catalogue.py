"""Every environment that can be named. A broken one is listed as such, and never hides another."""

import logging
import os
from collections.abc import Iterator, Sequence
from importlib.metadata import Distribution, distributions

from envhub.errors import InputError, describe, did_you_mean
from envhub.hub import registry
from envhub.hub.folders import host_paths
from envhub.hub.lock import Locked, installed, installed_folder
from envhub.hub.manifest import Manifest, from_distribution, from_source
from envhub.hub.paths import from_path, is_path

log = logging.getLogger(__name__)


def catalogue() -> dict[str, Manifest]:
    """By name. What `envhub install` added comes before what pip did, and that before what is bundled."""
    shipped = bundled()
    found = shipped | {manifest.name: manifest for manifest, _ in reversed(list(plugins(host_paths())))}
    try:
        locked = installed()
    except InputError as error:
        log.warning("%s Until it is mended, nothing that it lists can be used.", error)
        locked = {}
    for name, entry in locked.items():
        if not entry.is_bundled:
            found[name] = from_locked(entry)
        elif name in shipped:
            pins = entry.packages if entry.version == shipped[name].version else {}
            found[name] = shipped[name].model_copy(update={"isolated": entry.isolated, "pins": pins})
    return dict(sorted(found.items()))


def find(name: str) -> Manifest:
    """By its name, or by the path of a folder or a file."""
    if is_path(name) or (os.path.lexists(name.partition(":")[0]) and name not in catalogue()):
        return from_path(name)
    return find_named(name)


def find_named(name: str) -> Manifest:
    known = catalogue()
    if name not in known:
        raise InputError(
            f"Unknown environment {name[:200]!r}.{did_you_mean(name, known)} `envhub list` shows them all, and "
            "`envhub search` those that can be installed."
        )
    return known[name]


def bundled() -> dict[str, Manifest]:
    found = {}
    for entry in registry.read_registry(registry.bundled_registry()):
        try:
            found[entry.name] = from_source(entry.path, entry.name).model_copy(update={"tags": entry.tags})
        except InputError as error:
            found[entry.name] = _broken(entry.name, None, str(error))
    return found


def plugins(paths: Sequence[str]) -> Iterator[tuple[Manifest, Distribution]]:
    """The environments of the packages in these folders, in the order that Python would find them."""
    for package in distributions(path=list(paths)):
        try:
            yield from ((manifest, package) for manifest in from_distribution(package))
        except Exception as error:
            log.warning("Ignoring a package with damaged metadata in %s. %s", package.locate_file(""), describe(error))


def from_locked(entry: Locked) -> Manifest:
    folder = installed_folder(entry)
    manifest = next((one for one, _ in plugins([str(folder)]) if one.name == entry.name), None)
    manifest = manifest or _broken(entry.name, entry.version, "Its files are gone. Install it again.")
    facts = {"origin": "installed", "source": folder, "isolated": entry.isolated, "pins": entry.packages}
    return manifest.model_copy(update=facts)


def _broken(name: str, version: str | None, problem: str) -> Manifest:
    return Manifest(name=name, version=version, summary="", target="", requires=(), problem=problem)
