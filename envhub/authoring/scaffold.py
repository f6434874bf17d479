"""A new environment's package."""

import re
import tempfile
from pathlib import Path

from envhub.errors import InputError, did_you_mean
from envhub.hub.names import COMMANDS, NAME_PATTERN
from envhub.version import __version__

KINDS = ("tools", "game", "dataset", "agent")
_TEMPLATES = Path(__file__).parent / "templates"


def scaffold(folder: Path, kind: str) -> list[Path]:
    """The folder's name becomes the environment's. Returns the files."""
    name, kind = folder.name, kind.lower()
    if kind not in KINDS:
        raise InputError(f"The kinds are {', '.join(KINDS)}.{did_you_mean(kind, KINDS)}")
    if not re.fullmatch(NAME_PATTERN, name) or name.endswith("-") or ".." in folder.parts:
        nearest = re.sub(r"[^a-z0-9]+", "-", name.lower())[:64].strip("-")
        hint = f", such as {nearest}" if nearest else ""
        raise InputError(f"{str(folder)[:80]!r} cannot name an environment. Use up to 64 of a-z, 0-9 and -{hint}.")
    if name in COMMANDS or name == "rl":
        raise InputError(f"{name!r} is a name that envhub keeps for itself. Choose another.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose another name.")
    title = name.title().replace("-", "")
    words = {
        "NAME": name,
        "PACKAGE": f"envhub_{name.replace('-', '_')}",
        "CLASS": f"{title}Env" if title[0].isalpha() else f"Env{title}",
        "SDK": ".".join(__version__.split(".")[:2]),
    }

    def filled(text: str) -> str:
        return re.sub(r"__([A-Z]+)__", lambda match: words[match[1]], text)

    files = {
        Path(filled(str(file.relative_to(_TEMPLATES / part).with_suffix("")))): filled(file.read_text("utf-8"))
        for part in ("common", kind)
        for file in sorted((_TEMPLATES / part).rglob("*.in"))
    }
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            for path, text in files.items():
                (file := Path(scratch, name, path)).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text, encoding="utf-8")
            if folder.exists():
                folder.rmdir()
            Path(scratch, name).rename(folder)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}.") from error
    return [folder / path for path in sorted(files)]
