"""An environment's README. Reading it runs none of the plugin's code."""

from importlib.metadata import entry_points
from pathlib import Path

from envhub.errors import InputError
from envhub.files import read_text, read_toml
from envhub.hub.manifest import ENTRY_POINT_GROUP, Manifest

MAX_README_BYTES = 1 << 20


def readme(manifest: Manifest) -> str:
    """From its source folder, or else its installed metadata. Empty if it has none."""
    if manifest.source is not None:
        return _from_source(manifest.source)
    # The last of that name, as in the catalogue.
    packages = {point.name: point.dist for point in entry_points(group=ENTRY_POINT_GROUP)}
    package = packages.get(manifest.name)
    return str(package.metadata.json.get("description", ""))[:MAX_README_BYTES] if package else ""


def _from_source(folder: Path) -> str:
    declared = read_toml(folder / "pyproject.toml").get("project", {}).get("readme", "README.md")
    if isinstance(declared, dict):
        if "text" in declared:
            return str(declared["text"])
        declared = declared.get("file", "README.md")
    file = (folder / str(declared)).resolve()
    if not file.is_relative_to(folder.resolve()):
        raise InputError(f"The README of {folder} lies outside that folder, so it is not shown.")
    return read_text(file, MAX_README_BYTES) if file.is_file() else ""
