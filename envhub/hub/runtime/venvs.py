"""Building an isolated environment's venv, whose SDK is the running one."""

import csv
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envhub.errors import EnvhubError
from envhub.hub.folders import host_paths
from envhub.hub.manifest import DISTRIBUTION, Manifest
from envhub.hub.runtime.requirements import lookup, requirements_of
from envhub.hub.runtime.uv import pip_install, run_uv

SDK = Path(__file__).resolve().parents[2]
_OWNER = "envhub-environment"
_HOST_ONLY = {"fastapi", "httpx", "jinja2", "markdown-it-py", "tomlkit", "uv", "uvicorn", "websockets"}
"""What only the viewer, the host and the installer use, so that an environment may pin any version of it."""
# Putting the SDK's folder on the path would bring all the host's packages with it.
_IMPORT_SDK = """\
import importlib.util
import sys

spec = importlib.util.spec_from_file_location("envhub", {file!r})
sys.modules["envhub"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["envhub"])
"""


def build_venv(manifest: Manifest, venv: Path) -> None:
    failure = f"Could not install what {manifest.name} needs, even in a venv of its own:"
    run_uv(["venv", "--quiet", "--no-project", "--relocatable", "--python", sys.executable, venv], venv.parent, failure)
    sdk = _sdk_requirements()
    # uv keeps each of these that suits the environment. So the SDK's own needs cost no download.
    for package in _closure(sdk):
        if manifest.pins.get(canonicalize_name(package.name), package.version) == package.version:
            _copy(package, site_packages(venv))
    pip_install([*sdk, *manifest.dependencies()], venv, failure, python=python_of(venv), pins=manifest.pins)
    (site_packages(venv) / "envhub.py").write_text(_IMPORT_SDK.format(file=str(SDK / "__init__.py")), "utf-8")
    (venv / _OWNER).write_text(manifest.runtime_name, "utf-8")


def can_run_sdk(packages: Mapping[str, str]) -> bool:
    """Tell whether a venv with these versions has all that the running envhub needs, which an upgrade may add to."""
    return all(
        (version := packages.get(canonicalize_name(needed.name)))
        and needed.specifier.contains(version, prereleases=True)
        for needed in _sdk_requirements()
    )


def is_running_in_venv_of(name: str) -> bool:
    owner = Path(sys.prefix, _OWNER)
    return owner.is_file() and owner.read_text("utf-8") == name


def python_of(venv: Path) -> Path:
    return _folder(venv, "scripts") / ("python.exe" if os.name == "nt" else "python")


def site_packages(venv: Path) -> Path:
    return _folder(venv, "purelib")


def _folder(venv: Path, name: str) -> Path:
    return Path(sysconfig.get_path(name, "venv", {"base": str(venv), "platbase": str(venv)}))


def _sdk_requirements() -> list[Requirement]:
    envhub = lookup(DISTRIBUTION, host_paths())
    if envhub is None:
        raise EnvhubError("Isolation needs envhub to be installed. In its checkout, run: pip install -e .")
    return [one for one in requirements_of(envhub) if canonicalize_name(one.name) not in _HOST_ONLY]


def _closure(wanted: Iterable[Requirement]) -> Iterable[Distribution]:
    found: dict[str, Distribution] = {}
    unread, seen, host = list(wanted), set(), host_paths()
    while unread:
        requirement = unread.pop()
        if str(requirement) not in seen and (package := lookup(requirement.name, host)):
            seen.add(str(requirement))
            found[canonicalize_name(requirement.name)] = package
            unread += requirements_of(package, requirement.extras)
    return found.values()


def _copy(package: Distribution, site: Path) -> None:
    """Only what came from a wheel: conda's, Debian's and editable packages reach outside their folders."""
    record = package.read_text("RECORD")
    editable = '"editable"' in (package.read_text("direct_url.json") or "")
    if not record or editable or (package.read_text("INSTALLER") or "").strip() not in ("pip", "uv"):
        return
    origin = Path(str(package.locate_file("")))
    listed = [Path(row[0]) for row in csv.reader(record.splitlines()) if row]
    files = [one for one in listed if not one.is_absolute() and ".." not in one.parts and (origin / one).is_file()]
    for folder in {file.parent for file in files}:
        (site / folder).mkdir(parents=True, exist_ok=True)
    for file in files:
        if file.name == "RECORD" and file.parent.suffix == ".dist-info":
            # Written anew, so that replacing the package can never remove a file outside the venv.
            with (site / file).open("w", encoding="utf-8", newline="") as copy:
                csv.writer(copy).writerows((one.as_posix(), "", "") for one in files)
        elif not (site / file).exists():
            try:
                os.link(origin / file, site / file)
            except OSError:
                shutil.copy2(origin / file, site / file)
