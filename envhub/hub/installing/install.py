"""Install and uninstall. Everything is built aside and tried first, so a failure at any point changes nothing."""

import logging
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.version import Version

from envhub.errors import InputError
from envhub.home import home, home_folder
from envhub.hub import folders
from envhub.hub.catalogue import catalogue, find_named, from_locked, split_bridged
from envhub.hub.installing.fetching import Fetched, Fetcher
from envhub.hub.installing.guests import Guest, place_guest, requested_guest
from envhub.hub.isolation.process import try_loading
from envhub.hub.loading import forget
from envhub.hub.lock import BUNDLED, Locked, installed, installed_folder, lock_file, read_lock, write_lock
from envhub.hub.manifest import Manifest
from envhub.hub.runtime.provision import Runtime, built_for, provide
from envhub.hub.sources.wheels import Wheel, build_wheel

Consent = Callable[[str], None]
"""Takes a description of the code that is about to run, and raises unless the user agrees."""
_KEPT_WHEEL = ".wheel"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InstallOutcome:
    manifest: Manifest
    runtime: Runtime
    locked: Locked | None
    """None for a plugin that pip installed."""


@dataclass(frozen=True)
class _Installation:
    fetched: Fetched | Guest
    isolated: bool
    pins: Mapping[str, str] = field(default_factory=dict)


def install(requests: Sequence[str], consent: Consent, registry: str | None, isolated: bool) -> list[InstallOutcome]:
    with Fetcher() as fetcher:
        jobs = [_Installation(_requested(text, registry, fetcher), isolated) for text in requests]
        return _carry_out(jobs, consent, fetcher)


def install_lock(file: Path, consent: Consent, isolated: bool) -> list[InstallOutcome]:
    """Everything in a lock. What else is installed stays."""
    with Fetcher() as fetcher:
        entries = read_lock(file).values()
        jobs = [
            _Installation(_locked(one, file.parent, fetcher), isolated or one.isolated, one.packages) for one in entries
        ]
        return _carry_out(jobs, consent, fetcher)


def uninstall(names: Sequence[str]) -> None:
    """Runs, results and the environments' own data stay."""
    with _changing() as (entries, touched):
        for name in dict.fromkeys(names):
            if entries.pop(name, None) is None and find_named(name).origin == "pip":
                raise InputError(f"{name} was installed with pip, so `pip uninstall` removes it.")
            touched[name] = None


def export_lock(file: Path) -> list[Path]:
    """Write the lock, and beside it the wheels that no registry or repository holds. Returns those."""
    if file.resolve() == lock_file().resolve():
        raise InputError(f"{file} is envhub's own lock. Write the copy somewhere else.")
    entries, copies = [], []
    with folders.exclusive():
        for entry in installed().values():
            if entry.source.startswith("installed/") and entry.registry is None:
                copy = file.parent / f"{file.name}.wheels" / installed_folder(entry).name / Path(entry.source).name
                try:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copies.append(Path(shutil.copyfile(home() / entry.source, copy)))
                except OSError as error:
                    raise InputError(f"Cannot copy the wheel of {entry.name} to {copy}: {error.strerror}.") from error
                entry = entry.model_copy(update={"source": copy.relative_to(file.parent).as_posix()})
            entries.append(entry)
        write_lock(file, entries)
    return copies


def _requested(text: str, registry: str | None, fetcher: Fetcher) -> Fetched | Guest:
    if (bridged := split_bridged(text)) is None:
        return fetcher.requested(text, registry)
    if registry:
        raise InputError(f"{text} comes from a package index, which UV_INDEX names, and not from a --registry.")
    return requested_guest(*bridged)


def _locked(entry: Locked, folder: Path, fetcher: Fetcher) -> Fetched | Guest:
    if bridged := split_bridged(f"{entry.source}@{entry.version}") if entry.bridge else None:
        return replace(requested_guest(*bridged), sha256=entry.sha256)
    return fetcher.locked(entry, folder)


def _carry_out(jobs: Sequence[_Installation], consent: Consent, fetcher: Fetcher) -> list[InstallOutcome]:
    earlier = installed()
    for job in jobs:
        if isinstance(job.fetched, Fetched):
            _refuse_if_republished(job.fetched, earlier.get(job.fetched.name or ""))
    if foreign := [description for job in jobs if (description := _describe(job.fetched))]:
        consent("\n".join(foreign))
    outcomes: list[InstallOutcome] = []
    with _changing() as (entries, touched):
        for job in jobs:
            for manifest, entry in _placed(job, fetcher):
                if manifest.name in touched:
                    raise InputError(f"{manifest.name} is asked for twice. Install one of them.")
                touched[manifest.name] = None
                runtime = provide(manifest)
                if not manifest.is_bare_bridge:
                    try_loading(manifest, runtime)
                touched[manifest.name] = runtime.folder
                if entry:
                    entries[entry.name] = entry = entry.model_copy(update={"packages": runtime.packages()})
                outcomes.append(InstallOutcome(manifest, runtime, entry))
    return outcomes


@contextmanager
def _changing() -> Iterator[tuple[dict[str, Locked], dict[str, Path | None]]]:
    """The lock's entries to edit, and by name, the folder of dependencies that each changed environment keeps."""
    with folders.exclusive():
        entries, touched = installed(), dict[str, Path | None]()
        before = set(home().glob("packages/*"))
        try:
            yield entries, touched
            write_lock(lock_file(), entries.values())
        except BaseException:
            _sweep([folder for name in touched for folder in built_for(name) if folder not in before])
            raise
        _sweep([folder for name, kept in touched.items() for folder in built_for(name) if folder != kept])
        for name in touched:
            forget(name)


def _sweep(unused: list[Path]) -> None:
    """Also whatever an earlier install left, because it was killed or the folder was in use."""
    for folder in {*unused, *home().glob("installed/*")} - set(map(installed_folder, installed().values())):
        folders.discard(folder)


def _placed(job: _Installation, fetcher: Fetcher) -> Iterator[tuple[Manifest, Locked | None]]:
    """Each of the job's environments, with its own files in place and not yet in the lock."""
    if isinstance(job.fetched, Guest):
        manifest, locked = place_guest(job.fetched)
        yield manifest.model_copy(update={"pins": manifest.pins | dict(job.pins)}), locked
        return
    fetched, contents = job.fetched, job.fetched.contents
    if isinstance(contents, Manifest):
        if contents.origin == "pip" and job.isolated:
            raise InputError(f"{contents.name} was installed with pip. To isolate it, install its wheel or folder.")
        entry = Locked(name=contents.name, version=contents.version or "0", source=BUNDLED, isolated=job.isolated)
        manifest = contents.model_copy(update={"isolated": job.isolated, "pins": dict(job.pins)})
        yield manifest, entry if contents.origin == "bundled" else None
        return
    wheel = contents if isinstance(contents, Wheel) else build_wheel(contents, fetcher.scratch())
    # In this process, a package named like one of the host's could only replace it or be hidden by it.
    shadows = any(_in_host(module) for module in wheel.modules & {one.package or "" for one in wheel.environments})
    if shadows and not job.isolated:
        log.warning("Isolating %s: a module of the same name is installed.", wheel.file.name)
    for manifest in _chosen(wheel, fetched):
        entry = Locked(
            name=manifest.name,
            version=manifest.version or "0",
            registry=fetched.registry,
            source=fetched.source or "installed",
            sha256=wheel.sha256,
            commit=fetched.commit,
            isolated=job.isolated or shadows,
            packages=dict(job.pins),
        )
        folder = home_folder("installed") / installed_folder(entry).name
        with folders.staging() as staged:
            wheel.unpack(staged)
            if fetched.source is None:
                kept = folder / _KEPT_WHEEL / wheel.file.name
                entry = entry.model_copy(update={"source": kept.relative_to(home()).as_posix()})
            folders.settle(staged, folder)
        if fetched.source is None:
            kept.parent.mkdir(exist_ok=True)
            if not kept.exists():
                shutil.copyfile(wheel.file, kept.with_suffix(".partial")).replace(kept)
        yield from_locked(entry), entry


def _chosen(wheel: Wheel, fetched: Fetched) -> list[Manifest]:
    chosen = [one for one in wheel.environments if fetched.name in (one.name, None)]
    if not chosen or (fetched.version and Version(fetched.version) != Version(chosen[0].version or "0")):
        held = ", ".join(f"{one.name} {one.version}" for one in wheel.environments)
        raise InputError(
            f"{wheel.file.name} holds {held}, and not {fetched.name} {fetched.version or ''}".strip() + "."
        )
    return chosen


def _in_host(module: str) -> bool:
    spec = PathFinder.find_spec(module, folders.host_paths())
    return module in sys.stdlib_module_names or bool(spec and spec.origin and "-packages" in spec.origin)


def _refuse_if_republished(fetched: Fetched, earlier: Locked | None) -> None:
    if earlier and fetched.registry and (earlier.registry, earlier.version) == (fetched.registry, fetched.version):
        now = fetched.contents.sha256 if isinstance(fetched.contents, Wheel) else fetched.commit
        if now != (earlier.commit or earlier.sha256):
            raise InputError(
                f"{earlier.name} {earlier.version} in {fetched.registry} is not the one that was installed from "
                "there, and a published version should never change. If you trust the new one, uninstall first."
            )


def _describe(fetched: Fetched | Guest) -> str | None:
    """Say what the user is asked to agree to. None for what is here already."""
    if isinstance(fetched, Guest):
        return (
            f"{fetched.requirement}, for {fetched.bridge.name}\n  from:     your package index, with all that it needs"
        )
    if isinstance(fetched.contents, Manifest):
        return None
    wheel = fetched.contents if isinstance(fetched.contents, Wheel) else None
    chosen = _chosen(wheel, fetched) if wheel else []
    title = ", ".join(f"{one.name} {one.version}" for one in chosen) or fetched.name or "A package"
    facts = {
        "from": fetched.shown,
        "sha256": wheel and wheel.sha256,
        "commit": fetched.commit,
        "needs": chosen and ", ".join(map(str, chosen[0].dependencies())),
        "replaces": ", ".join(f"{old.name} {old.version}" for one in chosen if (old := catalogue().get(one.name))),
    }
    return "\n".join([title, *(f"  {label + ':':10}{text}" for label, text in facts.items() if text)])
