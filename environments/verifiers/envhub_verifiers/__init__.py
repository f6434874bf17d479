"""The bridge to packages written for verifiers. This module loads before verifiers is installed."""

import re
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

import envhub

__all__ = ["environment", "pins"]

_VERSIONS = ("0.4.0", "0.3.1")
_OLDER_API = re.compile(rb"^def load_environment\(", re.MULTILINE)


def pins(folder: Path, requires: Sequence[Requirement]) -> dict[str, str]:
    """Choose the version of verifiers for the package in this folder.

    Many packages allow any version, and yet need `load_environment`, which 0.4 dropped.
    """
    modules = (file for pattern in ("*.py", "[!.]*/*.py") for file in folder.glob(pattern))
    is_older = any(_OLDER_API.search(file.read_bytes()) for file in modules)
    for version in _VERSIONS[is_older:]:
        if all(one.specifier.contains(version) for one in requires if one.name.lower() == "verifiers"):
            return {"verifiers": version}
    return {}


def environment(target: str) -> type[envhub.Env]:
    """Return the class that plays the package of this name."""
    from envhub_verifiers.env import bind

    return bind(target)
