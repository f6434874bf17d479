"""Every environment that can be named: the bundled ones, and plugins found by entry point."""

from importlib.metadata import entry_points

from envhub.errors import InputError, did_you_mean
from envhub.hub import registry
from envhub.hub.manifest import ENTRY_POINT_GROUP, Manifest, from_entry_point, from_source


def catalogue() -> dict[str, Manifest]:
    """By name. A plugin that the user installed takes the place of a bundled one of the same name."""
    found = {entry.name: from_source(entry) for entry in registry.read_registry(registry.bundled_registry())}
    found.update({point.name: from_entry_point(point) for point in entry_points(group=ENTRY_POINT_GROUP)})
    return dict(sorted(found.items()))


def find(name: str) -> Manifest:
    known = catalogue()
    if name not in known:
        raise InputError(f"Unknown environment {name!r}.{did_you_mean(name, known)} `envhub list` shows them all.")
    return known[name]
