"""Where a registry or a package is: a path, an HTTPS URL or a git repository. None may hold a secret."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias
from urllib.parse import urlsplit

from envhub.errors import InputError

MAX_LOCATION_CHARACTERS = 2000
_GIT_FORM = "git+URL[@REF][#subdirectory=FOLDER], with an https://, ssh:// or file:// URL"


@dataclass(frozen=True)
class Git:
    url: str
    ref: str | None = None
    subdirectory: str | None = None

    def __str__(self) -> str:
        ref, folder = f"@{self.ref}" if self.ref else "", self.subdirectory and f"#subdirectory={self.subdirectory}"
        return f"git+{self.url}{ref}{folder or ''}"


@dataclass(frozen=True)
class Https:
    url: str

    def __str__(self) -> str:
        return self.url


Location: TypeAlias = Path | Https | Git


def is_remote(text: str) -> bool:
    return bool(re.match(r"git\+|[A-Za-z][A-Za-z0-9+.-]+://|[\w.-]+@[\w.-]+:", text))


def parse_location(text: str) -> Location:
    if not text or len(text) > MAX_LOCATION_CHARACTERS or not text.isprintable():
        raise InputError(f"A location is one line of 1 to {MAX_LOCATION_CHARACTERS:,} characters.")
    if not is_remote(text):
        local = Path(text).expanduser().resolve()
        is_bare_repository = (local / "HEAD").is_file() and (local / "objects").is_dir()
        return Git(local.as_uri()) if is_bare_repository else local
    if scp := re.fullmatch(r"(?:git\+)?([\w.-]+@[\w.-]+):(.+)", text):
        text = f"git+ssh://{scp[1]}/{scp[2].lstrip('/')}"
    address, _, fragment = text.removeprefix("git+").partition("#")
    try:
        parts = urlsplit(address)
        _ = parts.port
    except ValueError:
        raise InputError("That URL is malformed.") from None
    if parts.password or parts.query or (parts.username and parts.scheme != "ssh"):
        raise InputError(
            "A location is stored, so its URL may hold no user, password or query. Git uses your credential helper "
            "or SSH key. For HTTPS, give `envhub registry add` --token-env VARIABLE."
        )
    if not text.startswith("git+") and not parts.path.endswith(".git"):
        if parts.scheme != "https" or not parts.hostname:
            raise InputError(f"{address} is not an https:// URL. A git repository is written {_GIT_FORM}.")
        return Https(address)
    path, _, ref = parts.path.partition("@")
    folder = fragment.removeprefix("subdirectory=")
    sound_host = parts.scheme == "file" or (parts.scheme in ("https", "ssh") and re.match(r"[\w\[]", parts.netloc))
    if not sound_host or not re.fullmatch(r"(\w[\w./+-]*)?", ref) or (fragment and folder == fragment):
        raise InputError(f"A git repository is written {_GIT_FORM}.")
    return Git(f"{parts.scheme}://{parts.netloc}{path}", ref or None, folder or None)


def within(folder: Path, relative: str) -> Path:
    """A path that someone else's file names, which may not lead out of that file's folder."""
    path = (folder / relative).resolve() if relative.isprintable() else None
    if path is None or not path.is_relative_to(folder.resolve()):
        raise InputError(f"The path {relative[:200]!r} leads outside its registry, lock or repository.")
    return path
