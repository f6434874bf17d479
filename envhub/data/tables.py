"""Reading a table of records from the files that people keep them in."""

import os
from collections.abc import Iterator
from pathlib import Path

from envhub.data import delimited, json_files, parquet, sheets
from envhub.data.rows import LOG_SUFFIXES, TABLE_SUFFIXES, Row
from envhub.errors import InputError

_TEXT_READERS = {
    **dict.fromkeys((*LOG_SUFFIXES, ".json"), json_files.read),
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
}
_BINARY_READERS = {".xlsx": sheets.read_workbook, ".parquet": parquet.read}


def read_rows(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Row]:
    """Return the records of a JSONL, JSON, CSV, TSV, Excel or Parquet file, without empty rows.

    The headings of a CSV or a sheet are read in lower case, with `_` for spaces, and its cells are text. `encoding`
    names that of a text file which is not Unicode. JSONL may have up to 16 GiB, and the others 512 MiB.
    """
    return list(stream_rows(path, encoding))


def stream_rows(path: str | os.PathLike[str], encoding: str | None = None) -> Iterator[Row]:
    """Yield the rows of `read_rows`. JSONL and Parquet are never held whole."""
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if suffix in _TEXT_READERS:
        return _TEXT_READERS[suffix](file, encoding)
    if suffix in _BINARY_READERS:
        return _BINARY_READERS[suffix](file)
    raise InputError(f"Cannot tell the format of {file}. Its name must end in one of {', '.join(TABLE_SUFFIXES)}.")
