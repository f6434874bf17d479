"""The folders that the hub fills. Each appears whole, never changes, and stays while any process uses it."""

import atexit
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from envhub.home import home_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

_USERS = ".envhub-users"
_STAGING = ".staging-"

log = logging.getLogger(__name__)
_held: dict[Path, "BaseFileLock"] = {}


def is_ours(folder: str | Path) -> bool:
    return Path(folder, _USERS).is_dir()


def host_paths() -> list[str]:
    """Where the running Python finds the packages that envhub did not put there."""
    return [path for path in sys.path if not is_ours(path)]


@contextmanager
def exclusive() -> Iterator[None]:
    """Only one process changes what is installed at a time. It may be nested."""
    from filelock import FileLock, Timeout

    lock = FileLock(home_folder("packages") / ".lock", is_singleton=True)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.warning("Waiting for another install to finish.")
        lock.acquire()
    outermost, under_way = lock.lock_counter == 1, home_folder("packages") / ".under-way"
    try:
        if outermost:
            if under_way.exists():
                log.warning("An earlier install was interrupted. What was installed before it is whole.")
            under_way.touch()
            for leftover in home_folder("packages").glob(f"{_STAGING}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        if outermost:
            under_way.unlink(missing_ok=True)
        lock.release()


@contextmanager
def staging() -> Iterator[Path]:
    """A path to build a folder at, out of sight, for `settle`. Its parent is free for scratch files."""
    with exclusive(), tempfile.TemporaryDirectory(dir=home_folder("packages"), prefix=_STAGING) as scratch:
        yield Path(scratch, "staged")


def settle(staged: Path, folder: Path) -> Path:
    """A folder is named after its contents, so one that is already there is as good."""
    if not is_ours(folder):
        (staged / _USERS).mkdir(parents=True)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.move(staged, folder)
    return folder


def hold(folder: Path) -> None:
    """Keep the folder until this process ends, so that an upgrade cannot pull it from under a training run."""
    from filelock import FileLock

    mark = folder / _USERS / str(os.getpid())
    if is_ours(folder) and mark not in _held:
        with suppress(OSError):  # In a read-only home, nothing is removed either.
            lock = FileLock(mark, thread_local=False)
            lock.acquire(blocking=False)
            _held[mark] = lock
            atexit.register(mark.unlink, missing_ok=True)


def discard(folder: Path) -> None:
    """Remove it, unless it is held. Then a later install or uninstall does."""
    from filelock import FileLock, Timeout

    with suppress(Timeout):
        for mark in folder.glob(f"{_USERS}/*"):
            with FileLock(mark, blocking=False):
                pass
        with staging() as aside:
            shutil.move(folder, aside)
