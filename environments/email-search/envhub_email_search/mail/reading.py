"""Reading and parsing a source, on a second core when it is large, while the first one writes the index."""

import os
import pickle
import subprocess
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import envhub
from envhub_email_search.mail.decoding import storable
from envhub_email_search.mail.headers import DamagedError
from envhub_email_search.mail.message import Copy, parse
from envhub_email_search.mail.sources import Found, Source

_LARGE_FILE_BYTES, _LARGE_FOLDER_FILES = 4 * 2**20, 4000
_BATCH_MESSAGES, _BATCH_CHARS = 500, 4 * 2**20
# Not multiprocessing, which would either fork a process that has threads or run the caller's script again.
_CHILD = f"""
import pickle, sys
sys.path[:], path = pickle.load(sys.stdin.buffer)
from {__name__} import serve
serve(path)
"""


class Skipped(NamedTuple):
    name: str
    reason: str


class Filed(NamedTuple):
    copy: Copy
    mailbox: str | None
    as_sent: bool


class Batch(NamedTuple):
    messages: list[Filed | Skipped]
    done: int
    total: int


def parsed(found: Found) -> Filed | Skipped:
    content = found.entry.content
    try:
        if isinstance(content, DamagedError):
            raise content
        copy = content if isinstance(content, Copy) else parse(content)
    except DamagedError as error:
        return Skipped(storable(found.entry.name), storable(str(error)))
    return Filed(copy, found.mailbox, found.filed_as_sent or copy.labelled_sent)


def reading(path: Path) -> closing[Generator[Batch, None, None]]:
    """The source's messages, in order. Leaving the context stops the reading."""
    source = Source(path)
    large = source.total >= (_LARGE_FOLDER_FILES if path.is_dir() else _LARGE_FILE_BYTES)
    return closing(_from_child(path) if large and (os.cpu_count() or 1) > 1 else _batches(source))


def serve(path: Path) -> None:
    """The child's part. It ends with its parent, as its next write then fails."""
    with suppress(BrokenPipeError), os.fdopen(os.dup(sys.stdout.fileno()), "wb") as pipe:
        try:
            for batch in _batches(Source(path)):
                pickle.dump(batch, pipe)
                pipe.flush()
            pickle.dump(None, pipe)
        except envhub.InputError as error:
            pickle.dump(error, pipe)


def _batches(source: Source) -> Generator[Batch, None, None]:
    messages, size = list[Filed | Skipped](), 0
    for found in source:
        messages.append(message := parsed(found))
        size += len(message.copy.body) if isinstance(message, Filed) else 0
        if len(messages) == _BATCH_MESSAGES or size > _BATCH_CHARS:
            yield Batch(messages, source.done, source.total)
            messages, size = [], 0
    yield Batch(messages, source.total, source.total)


def _from_child(path: Path) -> Generator[Batch, None, None]:
    # In a session of its own, so that Ctrl-C reaches only the parent. -P keeps the working folder off its path.
    command, pipe = [sys.executable, "-P", "-c", _CHILD], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump((sys.path, path), child.stdin)
            child.stdin.close()
            while batch := pickle.load(child.stdout):
                if isinstance(batch, envhub.InputError):
                    raise batch
                yield batch
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise envhub.EnvhubError(f"The process that read {path} stopped early. Nothing was imported.") from None
        finally:
            child.kill()
