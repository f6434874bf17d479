"""From what a user asks for to a verified wheel or source tree. None of the package's code runs here."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from packaging.version import InvalidVersion, Version

from envhub.errors import EnvhubError, InputError, did_you_mean
from envhub.hub.catalogue import bundled, catalogue
from envhub.hub.lock import BUNDLED, Locked
from envhub.hub.manifest import Manifest
from envhub.hub.names import name_problem
from envhub.hub.paths import is_path, split_path
from envhub.hub.registry import Release
from envhub.hub.sources import registries
from envhub.hub.sources.git import check_out
from envhub.hub.sources.https import download
from envhub.hub.sources.locations import Git, Https, is_remote, parse_location, within
from envhub.hub.sources.wheels import MAX_WHEEL_BYTES, Wheel, copy_wheel, package_folder, read_wheel


@dataclass(frozen=True)
class Fetched:
    contents: Wheel | Path | Manifest
    """A wheel, a folder to build one from, or an environment that is already here: bundled, or installed by pip."""
    shown: str
    """Where it comes from, for the user."""
    name: str | None = None
    """With none, every environment in the package is installed."""
    version: str | None = None
    registry: str | None = None
    source: str | None = None
    """As the lock records it. With none, the lock points to the wheel that the install keeps."""
    commit: str | None = None


class Fetcher(ExitStack):
    """What it fetches lasts until it closes."""

    def __init__(self) -> None:
        super().__init__()
        self._opened: dict[str, registries.Opened] = {}

    def scratch(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="envhub-")))

    def requested(self, text: str, registry: str | None) -> Fetched:
        """`NAME[@VERSION]`, a folder, a wheel, a wheel's HTTPS URL with its hash, or `git+URL`."""
        if not (is_remote(text) or is_path(text) or text.endswith(".whl")):
            return self._named(text, registry)
        if registry:
            raise InputError("--registry goes with an environment's name, and not with a path or a URL.")
        if not is_remote(text):
            return self._local(text)
        location = parse_location(text)
        sha256 = text.partition("#sha256=")[2].lower()
        if isinstance(location, Https) and not sha256:
            raise InputError(f"A wheel's URL needs its hash: {location}#sha256=HASH. A repository's starts with git+.")
        return self._get(str(location), Path.cwd(), sha256, None)

    def locked(self, entry: Locked, folder: Path) -> Fetched:
        """`folder` holds the lock."""
        if entry.is_bundled:
            return self._bundled(entry.name, entry.version)
        if entry.registry:
            return self._released(entry, self._open(registries.named(entry.registry)))
        fetched = self._get(entry.source, folder, entry.sha256, entry.commit)
        source = entry.source if is_remote(entry.source) else None
        return replace(fetched, name=entry.name, version=entry.version, source=source)

    def _local(self, text: str) -> Fetched:
        path, name = split_path(text)
        if path.suffix == ".py" and path.is_file():
            raise InputError(f"One file needs no install: give {text} itself to `envhub eval` or `envhub train`.")
        if path.is_dir():
            return Fetched(package_folder(path), str(path), name)
        return Fetched(read_wheel(copy_wheel(path, self.scratch())), str(path), name)

    def _named(self, text: str, registry: str | None) -> Fetched:
        name, at, version = text.partition("@")
        is_folder = not registry and os.path.lexists(text.partition(":")[0])
        if problem := name_problem(name):
            if is_folder:
                return self._local(text)
            raise InputError(f"{problem}.")
        try:
            wanted = str(Version(version)) if at else None
        except InvalidVersion:
            raise InputError(f"{version[:80]!r} is not a version. Write it as in {name}@1.2.0.") from None
        if registry == BUNDLED or (registry is None and name in bundled()):
            return self._bundled(name, wanted)
        known = set(bundled())
        # The first registry that has the name decides, so that a later one can never outbid it with a higher version.
        for one in [registries.named(registry)] if registry else registries.added():
            contents = self._open(one)
            if releases := contents.versions_of(name):
                for release in releases:
                    if wanted is None or Version(release.version) == Version(wanted):
                        return self._released(release, contents)
                listed = ", ".join(release.version for release in releases)
                raise InputError(f"The registry {one.name} has {name} {listed}, and not {wanted}.")
            known |= {release.name for release in contents.releases}
        if is_folder:
            return self._local(text)
        if not registry and not at and (present := catalogue().get(name)) and present.origin == "pip":
            return Fetched(present, "pip", name)
        raise InputError(
            f"Unknown environment {name!r}.{did_you_mean(name, known)} `envhub search` shows what the registries "
            "hold, and `envhub registry add` adds one."
        )

    def _bundled(self, name: str, version: str | None) -> Fetched:
        manifest = bundled().get(name)
        if manifest is None or (version and Version(version) != Version(manifest.version or "0")):
            shipped = f"{name} {manifest.version}, and not {version}" if manifest else f"no {name}"
            raise InputError(f"This envhub comes with {shipped}.")
        return Fetched(manifest, BUNDLED, name, source=BUNDLED)

    def _open(self, registry: registries.Registry) -> registries.Opened:
        if registry.location not in self._opened:
            try:
                self._opened[registry.location] = self.enter_context(registries.opened(registry))
            except EnvhubError as error:
                error.add_note("Nothing was installed. --registry picks one registry, and skips the others.")
                raise
        return self._opened[registry.location]

    def _released(self, release: Release | Locked, where: registries.Opened) -> Fetched:
        fetched = self._get(release.source, where.base, release.sha256, release.commit, where.registry.token_env)
        location = where.registry.location
        shown = f"{fetched.shown} through {location}" if is_remote(release.source) else location
        return Fetched(fetched.contents, shown, release.name, release.version, location, release.source, fetched.commit)

    def _get(
        self, source: str, base: Path | Https, sha256: str | None, commit: str | None, token_env: str | None = None
    ) -> Fetched:
        scratch = self.scratch()
        if isinstance(base, Path) and not is_remote(source):
            file = within(base, source)
            return Fetched(read_wheel(copy_wheel(file, scratch), sha256), str(file))
        location = parse_location(source if is_remote(source) else urljoin(str(base), source))
        if isinstance(location, Git):
            if sha256 and not commit:
                raise InputError(f"{source} is a repository, so it is pinned by a commit and not by a hash.")
            commit = check_out(location, scratch / "clone", commit)
            folder = package_folder(within(scratch / "clone", location.subdirectory or "."), location)
            return Fetched(folder, str(location), source=str(location), commit=commit)
        assert isinstance(location, Https)
        address = urlsplit(location.url)
        file = scratch / Path(unquote(address.path)).name
        if file.suffix != ".whl" or not file.name.isprintable() or not sha256:
            raise InputError(f"{location} is not a wheel with a `sha256`.")
        same_host = address.netloc == urlsplit(str(base)).netloc
        download(location, file, MAX_WHEEL_BYTES, token_env if same_host else None)
        return Fetched(read_wheel(file, sha256), str(location), source=str(location))
