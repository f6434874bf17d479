"""Reading files as people save them, and writing them whole or not at all."""

import codecs
import os
import threading
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from envhub.errors import InputError

MAX_TOML_BYTES = 1 << 20


def read_text(path: Path, max_bytes: int, legacy: bool = False) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ending.

    `legacy` also takes Windows-1252, in which spreadsheets save CSV.
    """
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            data = b"" if too_large else file.read(max_bytes + 1)  # A pipe has no size.
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if too_large or len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        # With sound UTF-8 beside the bad byte, the file is damaged, and another charset would garble it.
        if not legacy or utf16 or not data.decode(errors="ignore").isascii():
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_TOML_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file that takes the place of `path` only once it is complete."""
    staged = path.parent / f".{path.name}.{os.getpid()}-{threading.get_ident()}.partial"
    try:
        try:
            with staged.open("w", encoding="utf-8", newline="") as file:
                yield file
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
