"""Deciding where an environment runs, and installing what it lacks there.

In order: on the host's packages alone, with a folder of additions behind them, or in a venv of its own.
"""

import hashlib
import logging
import re
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from envhub.errors import EnvhubError, redact
from envhub.home import home
from envhub.hub import folders
from envhub.hub.manifest import Manifest
from envhub.hub.runtime.requirements import needs, versions
from envhub.hub.runtime.uv import pip_install
from envhub.hub.runtime.venvs import SDK, build_venv, can_run_sdk, is_running_in_venv_of, python_of, site_packages
from envhub.version import __version__

FORMAT = 1
"""Part of each folder's name, so a folder of another layout is never read."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    folder: Path | None = None
    """The additions, or the venv."""
    isolated: bool = False

    @property
    def python(self) -> Path:
        return python_of(self.folder) if self.folder and self.isolated else Path(sys.executable)

    def packages(self) -> dict[str, str]:
        """The versions that envhub installed."""
        if self.folder is None:
            return {}
        return versions([site_packages(self.folder) if self.isolated else self.folder])


def existing(manifest: Manifest) -> Runtime | None:
    """Where it can run with nothing more installed. It is asked anew each time, as the host's packages change."""
    wanted = manifest.dependencies()
    if is_running_in_venv_of(manifest.runtime_name):
        return Runtime()
    if not manifest.isolated:
        for folder in (None, *_built(manifest, "added")):
            lacking = needs(wanted, manifest.pins, folder)
            if not lacking.missing and not lacking.conflicts:
                return Runtime(folder)
    for folder in _built(manifest, "venv") if manifest.source else ():
        runtime = Runtime(folder, isolated=True)
        packages = runtime.packages()
        agrees = all(manifest.pins.get(name, version) == version for name, version in packages.items())
        if agrees and runtime.python.exists() and can_run_sdk(packages):
            return runtime
    return None


def provide(manifest: Manifest) -> Runtime:
    if runtime := existing(manifest):
        return runtime
    if manifest.source is None:
        lacking = needs(manifest.dependencies(), {})
        reasons = [*(f"it needs {one}" for one in lacking.missing), *lacking.conflicts]
        raise EnvhubError(
            f"{manifest.name} cannot run: {redact('; '.join(reasons))}. Reinstall its package with pip, or give its "
            "wheel or folder to `envhub install`."
        )
    with folders.exclusive():  # Another process may have done it meanwhile.
        return existing(manifest) or (None if manifest.isolated else _add_to_host(manifest)) or _isolate(manifest)


def enter(manifest: Manifest) -> Runtime:
    """Provide for it, and unless it is isolated, make its dependencies importable in this process."""
    runtime = provide(manifest)
    if runtime.folder and not runtime.isolated:
        loaded = versions(path for path in sys.path if folders.is_ours(path))
        own = runtime.packages()
        if clash := [name for name, version in own.items() if loaded.get(name, version) != version]:
            log.warning("Isolating %s, as another environment here has loaded a different %s.", manifest.name, clash[0])
            runtime = provide(manifest.model_copy(update={"isolated": True, "pins": own}))
        else:
            site.addsitedir(str(runtime.folder))  # At the end of the path, so the host's own packages always win.
    for folder in filter(None, (runtime.folder, manifest.source, manifest.guest)):
        folders.hold(folder)
    return runtime


def built_for(name: str) -> list[Path]:
    """Every folder of dependencies that was made for an environment of this name."""
    return sorted(home().glob(f"packages/{_slug(name)}.*"))


def _add_to_host(manifest: Manifest) -> Runtime | None:
    """None if that would take another version of one of the host's packages."""
    lacking = needs(manifest.dependencies(), manifest.pins)
    if not lacking.conflicts:
        log.warning("Installing %s for %s", redact(", ".join(map(str, lacking.missing))), manifest.name)
    failure, asked = f"Could not install what {manifest.name} needs:", []
    with folders.staging() as staged:
        # More than one round only if an addition asks for an extra of one of the host's packages.
        while not lacking.conflicts and (new := [one for one in lacking.missing if one not in asked]):
            asked += new
            pip_install(asked, staged, failure, pins=manifest.pins, leaving_out=versions(folders.host_paths()))
            lacking = needs(manifest.dependencies(), manifest.pins, staged)
        if not lacking.conflicts and not lacking.missing:
            return _keep(manifest, Runtime(staged))
    log.warning("Isolating %s: %s.", manifest.name, "; ".join(lacking.conflicts) or "its needs clash with the host's")
    return None


def _isolate(manifest: Manifest) -> Runtime:
    log.warning("Making a venv for %s", manifest.name)
    with folders.staging() as staged:
        build_venv(manifest, staged)
        return _keep(manifest, Runtime(staged, isolated=True))


def _keep(manifest: Manifest, staged: Runtime) -> Runtime:
    assert staged.folder is not None
    name = f"{_prefix(manifest, 'venv' if staged.isolated else 'added')}.{_digest(staged.packages())}"
    return Runtime(folders.settle(staged.folder, home() / "packages" / name), staged.isolated)


def _built(manifest: Manifest, kind: str) -> list[Path]:
    return [one for one in sorted(home().glob(f"packages/{_prefix(manifest, kind)}.*")) if folders.is_ours(one)]


def _prefix(manifest: Manifest, kind: str) -> str:
    # Several interpreters, and several installations of envhub, may share a home.
    host = sys.implementation.cache_tag, sysconfig.get_platform(), sys.prefix, str(SDK), __version__
    return f"{_slug(manifest.runtime_name)}.{kind}.{_digest([FORMAT, host, sorted(manifest.requires)])}"


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:64]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:10]
