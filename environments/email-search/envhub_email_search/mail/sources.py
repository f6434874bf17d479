"""Walking a file, a folder or an archive, and telling from a message's path whose mailbox it is in."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import envhub
from envhub_email_search.mail.files import Entry, entries
from envhub_email_search.mail.headers import DamagedError
from envhub_email_search.mail.owners import ENRON_MAILBOX

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_BROKEN = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)
# What operating systems and mail programs keep beside the mail.
_NOT_MAIL = re.compile(
    r"\.(?!.*\.(?:eml|mbox)\Z).*|\._.*|.*\.msf|dovecot.*|courier.*|maildir(?:folder|size)|subscriptions"
    r"|table_of_contents|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_SENT_FOLDER = re.compile(r"(?:.*\.|_)?sent(?:[ _-](?:items|mail|messages))?(?:\.mbox)?", re.IGNORECASE)
_NUMBERED = re.compile(r"\d+[._]?")


@dataclass(frozen=True)
class Found:
    entry: Entry
    mailbox: str | None = None
    """None unless the source is laid out by owner, as the Enron corpus is."""
    filed_as_sent: bool = False


class Source:
    """Yields each message once, in a fixed order. `done` of `total` says how far it is, in files or in bytes."""

    def __init__(self, path: Path) -> None:
        if not path.is_file() and not path.is_dir():
            raise envhub.InputError(f"{path} is neither a regular file nor a folder. Save the mail to a file first.")
        self.path, self.done = path, 0
        self.total = sum(1 for _ in self._walk()) if path.is_dir() else path.stat().st_size
        self._above = Path(os.path.normpath(path.absolute())).parts[-3:] if path.is_dir() else ()

    def __iter__(self) -> Iterator[Found]:
        try:
            yield from self._folder() if self.path.is_dir() else self._file()
        except _BROKEN as error:
            reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
            raise envhub.InputError(f"Cannot read {self.path}: {reason}. Nothing was imported.") from error

    def _folder(self) -> Iterator[Found]:
        for name, problem in self._walk():
            self.done += 1
            try:
                if problem:
                    raise problem
                if not (file := self.path / name).is_file():
                    raise OSError(0, "it is a broken link or a special file")
                with file.open("rb") as stream:
                    yield from self._messages(name, stream)
            except OSError as error:
                yield Found(Entry(name, DamagedError(f"it cannot be read: {error.strerror}")))

    def _walk(self) -> Iterator[tuple[str, OSError | None]]:
        unreadable: list[OSError] = []
        for folder, inner, names in os.walk(self.path, onerror=unreadable.append):
            unfinished = ["tmp"] if {"cur", "new"} <= set(inner) else []  # Maildir's deliveries in progress.
            inner[:] = sorted(set(inner) - {".git", ".notmuch", "__MACOSX", *unfinished})
            inside = "".join(f"{part}/" for part in Path(folder).relative_to(self.path).parts)
            yield from ((inside + name, None) for name in sorted(names) if not _NOT_MAIL.fullmatch(name))
            linked = OSError(0, "it is a link to a folder, so import it by itself")
            yield from ((inside + name, linked) for name in inner if Path(folder, name).is_symlink())
        yield from ((os.path.relpath(error.filename, self.path), error) for error in unreadable)

    def _file(self) -> Iterator[Found]:
        with self.path.open("rb") as file:
            start = file.peek(8)
            opener = next((opener for mark, opener in _COMPRESSED.items() if start.startswith(mark)), None)
            stream = io.BufferedReader(opener(file), 2**16) if opener else file
            if start.startswith(b"PK\x03\x04"):
                found = self._zip(file)
            elif stream.peek(512)[257:262] == b"ustar":
                found = self._tar(stream)
            else:
                found = self._messages(self.path.name, stream)
            for one in found:
                with suppress(ValueError):  # It is closed after its last line.
                    self.done = file.tell()
                yield one

    def _tar(self, stream: io.BufferedReader) -> Iterator[Found]:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            while member := archive.next():
                cast(Any, archive).members.clear()  # It would remember all 500,000.
                if member.isfile() and not _NOT_MAIL.fullmatch(member.name.rpartition("/")[2]):
                    yield from self._messages(member.name, cast(io.BufferedReader, archive.extractfile(member)))
                elif member.islnk() or member.issym():
                    yield Found(Entry(member.name, DamagedError("it is a link")))
            # tarfile takes a damaged header for the end, and a compressed file's checksum comes last.
            padding = [not block.strip(b"\0") for block in iter(lambda: stream.read(2**20), b"")]
            if not padding or not all(padding):
                raise tarfile.ReadError("it does not end as an archive should")

    def _zip(self, file: io.BufferedReader) -> Iterator[Found]:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.is_dir() or _NOT_MAIL.fullmatch(member.filename.rpartition("/")[2]):
                    continue
                try:
                    stream = archive.open(member)
                except RuntimeError as error:  # A password, or a method of compression that Python lacks.
                    reason = "it has a password" if member.flag_bits & 1 else str(error).lower()
                    yield Found(Entry(member.filename, DamagedError(f"{reason}: unpack it first")))
                    continue
                with stream:
                    yield from self._messages(member.filename, io.BufferedReader(cast(Any, stream)))

    def _messages(self, name: str, stream: io.BufferedReader) -> Iterator[Found]:
        try:
            for entry in entries(name, stream):
                folder, _, file = (entry.filed or name).replace("\\", "/").rpartition("/")
                # All numbered files of a folder are filed alike, so one answer serves them all.
                like = ("0" if file.isdigit() else "0.") if _NUMBERED.fullmatch(file) else file
                yield Found(entry, *_filing(() if entry.filed else self._above, f"{folder}/{like}"))
        except DamagedError as error:
            yield Found(Entry(name, error))


@lru_cache(maxsize=64)
def _filing(above: tuple[str, ...], path: str) -> tuple[str | None, bool]:
    """The mailbox, and whether this is a folder of sent mail. `above` ends with the source folder's own name."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return _mailbox(above, parts), any(map(_SENT_FOLDER.fullmatch, (*above[-1:], *parts)))


def _mailbox(above: Sequence[str], parts: Sequence[str]) -> str | None:
    """In maildir/OWNER/FOLDER/12. it is OWNER, wherever along that path the source starts."""
    folders = [*above, *parts[:-1]]
    if not folders or not parts or not _NUMBERED.fullmatch(parts[-1]) or folders[-1] in ("cur", "new"):
        return None
    if "maildir" in folders[:-1]:
        return folders[len(folders) - 1 - folders[-2::-1].index("maildir")].lower()
    named = (folder.lower() for folder in (*parts[:-1][:2], *above[-1:]))
    numbered_by_owner = parts[0].lower() if len(parts) > 2 and not parts[-1].isdigit() else None
    return next(filter(ENRON_MAILBOX.fullmatch, named), numbered_by_owner)
