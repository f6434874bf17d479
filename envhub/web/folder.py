"""Writing a site into a folder that may hold other files.

A ledger there names each file that an export wrote, with its hash. Only a file that matches it is ever replaced or
deleted.
"""

import hashlib
import re
from collections.abc import Callable, Collection
from pathlib import Path

from envhub.errors import InputError
from envhub.files import replacing

LEDGER = ".envhub-site"
_HEADING = "The files that envhub ui --export wrote, and may replace or delete.\n"
_ENTRY = re.compile(r"^([0-9a-f]{64}) ([a-z0-9-]+\.[a-z]+)$", re.MULTILINE)


def write_site(folder: Path, names: Collection[str], content: Callable[[str], str]) -> None:
    """Afterwards, of the files that exports wrote there, just `names` are left."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _write(folder, names, content)
    except FileExistsError as error:
        raise InputError(f"{folder} is not a folder. Give --export a folder, which need not exist yet.") from error
    except OSError as error:
        raise InputError(f"Cannot export to {folder}: {error.strerror}.") from error


def _write(folder: Path, names: Collection[str], content: Callable[[str], str]) -> None:
    ledger = folder / LEDGER
    written = _read_ledger(ledger)
    earlier = {name for _, name in written}
    for name in sorted(earlier.union(names)):
        path = folder / name
        if _taken(path) and not (_plain_file(path) and (_hash(path.read_bytes()), name) in written):
            raise _in_the_way(path)
    # First, so that even an export that fails leaves no transcript that was to go.
    for name in earlier.difference(names):
        (folder / name).unlink(missing_ok=True)
    entries = []
    with ledger.open("a", encoding="utf-8", newline="") as journal:
        journal.write("\n" if journal.tell() else _HEADING)
        for name in names:
            data = content(name).encode(errors="replace")
            entries.append(f"{_hash(data)} {name}\n")
            # Entered before it exists, so that an interrupted export leaves no file unaccounted for.
            journal.write(entries[-1])
            journal.flush()
            with replacing(folder / name) as file:
                file.write(data.decode())
    with replacing(ledger) as file:
        file.writelines([_HEADING, *entries])


def _read_ledger(ledger: Path) -> set[tuple[str, str]]:
    if not _taken(ledger):
        return set()
    if not _plain_file(ledger) or not (text := ledger.read_text("utf-8", "replace")).startswith(_HEADING):
        raise _in_the_way(ledger)
    return set(_ENTRY.findall(text))


def _in_the_way(path: Path) -> InputError:
    return InputError(f"{path} was not written by an export, or has changed since. Move it, or export elsewhere.")


def _taken(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
