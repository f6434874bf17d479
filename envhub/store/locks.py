"""One writer for each run or result. The system lets go of a lock when its process dies."""

from contextlib import AbstractContextManager

from filelock import FileLock, Timeout

from envhub.errors import InputError
from envhub.home import home_folder

_OUTLASTS_A_LOOK = 0.2


def claim(name: str, refusal: str) -> AbstractContextManager[object]:
    try:
        return _lock(name).acquire(timeout=_OUTLASTS_A_LOOK)
    except Timeout:
        raise InputError(refusal) from None


def is_claimed(name: str) -> bool:
    try:
        with _lock(name).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _lock(name: str) -> FileLock:
    return FileLock(home_folder("locks") / f"{name.lower()}.lock")
