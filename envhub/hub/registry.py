"""The registry file: which environments exist, and where their sources are."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from envhub.errors import newer_format
from envhub.files import read_toml
from envhub.hub.names import NAME_PATTERN
from envhub.validation import validate

FORMAT = 1


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=NAME_PATTERN)
    path: Path
    """The package's folder, relative to the registry file."""
    tags: tuple[str, ...] = ()


class _Registry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: int = Field(ge=1)
    environment: list[Entry] = []


def read_registry(file: Path) -> list[Entry]:
    contents = read_toml(file)
    if isinstance(found := contents.get("format"), int) and found > FORMAT:
        raise newer_format(file, found, FORMAT)
    entries = validate(_Registry, contents, str(file)).environment
    return [entry.model_copy(update={"path": file.parent / entry.path}) for entry in entries]


def bundled_registry() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    shipped = package / "_bundled" / "registry.toml"
    return shipped if shipped.exists() else package.parent / "registry.toml"
