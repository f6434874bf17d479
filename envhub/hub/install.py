"""Installing a bundled environment's missing dependencies under the home, with the host's packages untouched."""

import logging
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import invalidate_caches
from importlib.metadata import distributions
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from envhub.errors import EnvhubError, redact
from envhub.home import home, home_folder
from envhub.hub.manifest import DISTRIBUTION, Manifest

log = logging.getLogger(__name__)


def missing_dependencies(manifest: Manifest) -> list[Requirement]:
    wanted = manifest.dependencies()
    return _unmet(wanted, _versions([*sys.path, str(_packages_folder(manifest))])) if wanted else []


def install(manifest: Manifest) -> list[str]:
    """Make the environment importable in this process. Returns the requirements that had to be installed."""
    folder = _packages_folder(manifest)
    missing = missing_dependencies(manifest)
    if missing and manifest.source is None:
        raise EnvhubError(f"{manifest.name} needs {', '.join(map(str, missing))}. Reinstall its package with pip.")
    if missing:
        with FileLock(home_folder("packages") / ".lock"):
            if missing := missing_dependencies(manifest):  # Another process may have done it meanwhile.
                log.warning("Installing %s for %s", redact(", ".join(map(str, missing))), manifest.name)
                _fetch(manifest, folder)
    # Appended, so that the host's own packages always win.
    if folder.is_dir() and str(folder) not in sys.path:
        sys.path.append(str(folder))
    invalidate_caches()
    return [str(requirement) for requirement in missing]


def _packages_folder(manifest: Manifest) -> Path:
    # Compiled packages suit one interpreter and platform, and several may share a home.
    return home() / "packages" / f"{manifest.name}.{sys.implementation.cache_tag}.{sysconfig.get_platform()}"


def _versions(paths: list[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for distribution in distributions(path=paths):
        if distribution.name:
            versions.setdefault(canonicalize_name(distribution.name), distribution.version)
    return versions


def _unmet(requirements: list[Requirement], present: dict[str, str]) -> list[Requirement]:
    return [
        requirement
        for requirement in requirements
        if (version := present.get(canonicalize_name(requirement.name))) is None
        or not requirement.specifier.contains(version, prereleases=True)
    ]


def _fetch(manifest: Manifest, folder: Path) -> None:
    host = _versions([path for path in sys.path if path != str(folder)])
    wanted = map(str, _unmet(manifest.dependencies(), host))
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".installing-") as scratch:
        pins, never, staged = (Path(scratch, name) for name in ("pins.txt", "never.txt", "packages"))
        pins.write_text("".join(f"{name}=={version}\n" for name, version in host.items()))
        never.write_text(f"{DISTRIBUTION}\n")
        command = [find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable, "--target", str(staged)]
        # uv splits these two options at spaces, so they get names relative to the scratch folder.
        command += ["--constraints", pins.name, "--excludes", never.name, "--", *wanted]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
        if done.returncode:
            raise EnvhubError(f"Could not install what {manifest.name} needs:\n{redact(done.stderr.strip())}")
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)
