"""The registry file. The bundled one lists folders, and any other lists published versions."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from envhub.errors import InputError, newer_format
from envhub.files import read_toml
from envhub.hub.names import name_problem
from envhub.validation import validate

FORMAT = 1
FILE_NAME = "registry.toml"

Item = TypeVar("Item", bound=BaseModel)


def _usable_name(name: str) -> str:
    if problem := name_problem(name):
        raise ValueError(problem)
    return name


def _pep_440(version: str) -> str:
    try:
        return str(Version(version))
    except InvalidVersion:
        raise ValueError("a version looks like 1.2.0") from None


_Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Name = Annotated[str, AfterValidator(_usable_name)]
VersionText = Annotated[str, Field(max_length=100), AfterValidator(_pep_440)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$"), _Lower]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$"), _Lower]


class Entry(BaseModel):
    """A bundled environment."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    path: Path
    """The package's folder, relative to the registry file."""
    tags: tuple[str, ...] = ()


class Release(BaseModel):
    """A published version."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    version: VersionText
    summary: str = Field(default="", max_length=1000)
    tags: tuple[str, ...] = ()
    source: str
    """A wheel, as a path relative to the registry file or an HTTPS URL. Or `git+URL`."""
    sha256: Sha256 | None = None
    commit: Commit | None = None

    @model_validator(mode="before")
    @classmethod
    def _not_a_folder(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and "path" in value:
            raise ValueError("only the bundled registry lists folders. Add a version with `envhub publish`")
        return value

    @model_validator(mode="after")
    def _pinned(self) -> Self:
        if not (self.commit if self.source.startswith("git+") else self.sha256):
            raise ValueError("a wheel needs its `sha256`, and a git source its full `commit`")
        return self


class _Listing(BaseModel, Generic[Item]):
    model_config = ConfigDict(extra="forbid")

    format: int = Field(ge=1)
    environment: list[Item] = []


def read_listing(file: Path, item: type[Item], supported: int = FORMAT, shown: str | None = None) -> list[Item]:
    """The `[[environment]]` tables of a registry or a lock. Errors call the file `shown`."""
    try:
        contents = read_toml(file)
    except InputError as error:
        raise InputError(str(error).replace(str(file), shown or str(file))) from None
    if isinstance(found := contents.get("format"), int) and found > supported:
        raise newer_format(shown or file, found, supported)
    return validate(_Listing[item], contents, shown or str(file)).environment  # type: ignore[valid-type]


def read_registry(file: Path) -> list[Entry]:
    return [entry.model_copy(update={"path": file.parent / entry.path}) for entry in read_listing(file, Entry)]


def read_releases(file: Path, shown: str) -> list[Release]:
    releases = read_listing(file, Release, shown=shown)
    for (name, version), count in Counter((one.name, Version(one.version)) for one in releases).items():
        if count > 1:
            raise InputError(f"{shown} lists {name} {version} more than once. Keep the one that was published first.")
    return releases


def bundled_registry() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    shipped = package / "_bundled" / FILE_NAME
    return shipped if shipped.exists() else package.parent / FILE_NAME
