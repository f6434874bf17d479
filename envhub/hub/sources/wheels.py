"""Building a wheel, and reading one without running any of it."""

import hashlib
import shutil
import sys
import zipfile
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from envhub.errors import InputError, describe
from envhub.hub.manifest import ENTRY_POINT_GROUP, NEVER_FETCHED, Manifest, from_distribution
from envhub.hub.names import name_problem
from envhub.hub.runtime.uv import pip_install, run_uv

MAX_WHEEL_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 4 << 30


@dataclass(frozen=True)
class Wheel:
    file: Path
    sha256: str
    environments: list[Manifest]
    modules: frozenset[str]
    """The top-level names that it makes importable."""

    def unpack(self, folder: Path) -> None:
        """Into a folder whose parent is free for scratch files."""
        pip_install([self.file], folder, f"Could not unpack {self.file.name}:", dependencies=False)


def package_folder(folder: Path, shown: object = None) -> Path:
    if not (folder / "pyproject.toml").is_file():
        cure = "If the package is in a folder, add #subdirectory=FOLDER." if shown else "`envhub new` makes a package."
        raise InputError(f"{shown or folder} has no pyproject.toml. {cure}")
    return folder


def build_wheel(source: Path, scratch: Path) -> Wheel:
    """This runs the package's build backend, which is the package's code."""
    (scratch / "never.txt").write_text("".join(f"{name}<0\n" for name in NEVER_FETCHED))
    options = ["--wheel", "--no-sources", "--python", sys.executable, "--build-constraints", "never.txt"]
    run_uv(["build", *options, "--out-dir", "built", "--", source], scratch, f"Could not build {source}:")
    return read_wheel(next(scratch.glob("built/*.whl")))


def copy_wheel(source: Path, scratch: Path) -> Path:
    """The copy is what is verified and installed, whatever then happens to the original."""
    if not source.is_file():
        raise InputError(f"There is no wheel at {source}.")
    _check_size(source)
    return Path(shutil.copyfile(source, scratch / source.name))


def read_wheel(file: Path, sha256: str | None = None) -> Wheel:
    """Its hash is verified before it is so much as opened as an archive."""
    _check_size(file)
    with file.open("rb") as contents:
        found = hashlib.file_digest(contents, "sha256").hexdigest()
    if sha256 and found != sha256:
        raise InputError(
            f"{file.name} has the SHA-256 {found}, where {sha256} was expected. It was changed or damaged after it "
            "was published, so none of it was run or installed."
        )
    try:
        package = parse_wheel_filename(file.name)[0]
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{file.name} unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes.")
            tops = {name.partition("/")[0] for name in archive.namelist()}
            [metadata] = (top for top in tops if top.endswith(".dist-info"))
            environments = from_distribution(PathDistribution(zipfile.Path(archive, f"{metadata}/")))
            for manifest in environments:
                Version(manifest.version or "")
    except InputError:
        raise
    except (InvalidWheelFilename, zipfile.BadZipFile, ValueError, TypeError) as error:
        raise InputError(f"{file.name} is not a valid wheel. {describe(error)}") from error
    modules = frozenset(name for top in tops if (name := top.removesuffix(".py")).isidentifier())
    if canonicalize_name(package) in NEVER_FETCHED or modules & {"envhub", "envhub_trainer"}:
        raise InputError(f"{file.name} would take the place of envhub itself. Give its package another name.")
    if not environments:
        raise InputError(f"{file.name} has no entry point in the group {ENTRY_POINT_GROUP!r}.")
    for manifest in environments:
        _check_manifest(manifest)
    return Wheel(file, found, environments, modules)


def _check_manifest(manifest: Manifest) -> None:
    if problem := name_problem(manifest.name):
        raise InputError(f"{problem}.")
    manifest.dependencies()
    for requirement in map(Requirement, manifest.requires):
        user = (requirement.url or "").partition("://")[2].partition("/")[0].rpartition("@")[0]
        if user and (":" in user or "ssh://" not in (requirement.url or "")):
            raise InputError(f"{manifest.name} has a password or a token in the URL of {requirement.name}. Remove it.")


def _check_size(file: Path) -> None:
    if file.stat().st_size > MAX_WHEEL_BYTES:
        raise InputError(f"{file.name} is over the limit of {MAX_WHEEL_BYTES:,} bytes.")
