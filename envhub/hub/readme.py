"""An environment's README. Reading it runs none of the plugin's code."""

from pathlib import Path

from envhub.errors import InputError
from envhub.files import read_text, read_toml
from envhub.hub.catalogue import plugins
from envhub.hub.folders import host_paths
from envhub.hub.manifest import Manifest

MAX_README_BYTES = 1 << 20


def readme(manifest: Manifest) -> str:
    """From its source folder, or else its installed metadata. Empty if it has none."""
    if manifest.source is not None and manifest.origin != "installed":
        return _from_source(manifest.source)
    found = plugins([str(manifest.source)] if manifest.source else host_paths())
    package = next((package for one, package in found if one.name == manifest.name), None)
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
