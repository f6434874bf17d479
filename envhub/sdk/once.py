"""Loading something once a process, under a key that need not be hashable."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

_KEYS_KEPT = 16


@dataclass
class _Entry:
    key: Any
    # One lock each, because loading may itself load something else, on another thread.
    lock: threading.Lock = field(default_factory=threading.Lock)
    loaded: list[Any] = field(default_factory=list)


_entries: dict[type, deque[_Entry]] = {}
_lock = threading.Lock()


def load_once(owner: type, key: Any, load: Callable[[], T]) -> T:
    with _lock:
        entries = _entries.setdefault(owner, deque(maxlen=_KEYS_KEPT))
        entry = next((entry for entry in entries if _equal(entry.key, key)), None)
        if entry is None:
            entries.append(entry := _Entry(key))
    with entry.lock:
        if not entry.loaded:
            entry.loaded.append(load())
        value: T = entry.loaded[0]
        return value


def _equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # Two different arrays have no single truth value.
        return False
