"""Every environment that can be named: the bundled ones, and plugins found by entry point."""

import os
from importlib.metadata import entry_points

from envhub.errors import InputError, did_you_mean
from envhub.hub import registry
from envhub.hub.manifest import ENTRY_POINT_GROUP, Manifest, from_entry_point, from_source
from envhub.hub.paths import from_path, is_path


def catalogue() -> dict[str, Manifest]:
    """By name. A plugin that the user installed takes the place of a bundled one of the same name."""
    found = {
        entry.name: from_source(entry.path, entry.name).model_copy(update={"tags": entry.tags})
        for entry in registry.read_registry(registry.bundled_registry())
    }
    found.update({point.name: from_entry_point(point) for point in entry_points(group=ENTRY_POINT_GROUP)})
    return dict(sorted(found.items()))


def find(name: str) -> Manifest:
    """By its name, or by the path of a folder or a file."""
    if is_path(name) or (os.path.lexists(name.partition(":")[0]) and name not in catalogue()):
        return from_path(name)
    return find_named(name)


def find_named(name: str) -> Manifest:
    known = catalogue()
    if name not in known:
        raise InputError(f"Unknown environment {name!r}.{did_you_mean(name, known)} `envhub list` shows them all.")
    return known[name]
