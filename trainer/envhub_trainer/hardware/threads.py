"""Fitting torch's threads to the cores that other programs leave free.

Threads meet after every operation, so one that shares its core with another program holds up all the rest.
"""

import os
import threading
import time
from collections.abc import Collection

import psutil
import torch

_WINDOW_SECONDS = 0.5


def threads_for(cores: int, busy_elsewhere: float, most: int) -> int:
    """Count the threads to use. A core that is busy for over a third of the time is left alone."""
    return max(1, min(most, int(cores - busy_elsewhere + 1 / 3)))


def _cores() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


class _Load:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._most = self._threads = torch.get_num_threads()
        self._last = self._read()

    def threads(self) -> int:
        with self._lock:
            if time.monotonic() - self._last[0] >= _WINDOW_SECONDS:
                (then, before), self._last = self._last, self._read()
                busy = (self._last[1] - before) / (self._last[0] - then)
                self._threads = threads_for(len(_cores()), busy, self._most)
            return self._threads

    @staticmethod
    def _read() -> tuple[float, float]:
        """Return the time, and the seconds that other processes have had of this one's cores."""
        cores = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in _cores()]
        busy = sum(times.user + times.system + getattr(times, "nice", 0.0) for times in cores)
        return time.monotonic(), busy - time.process_time()


_load = None if "OMP_NUM_THREADS" in os.environ else _Load()


def fit_threads() -> None:
    """Set the calling thread's number of workers, unless the user has fixed it with OMP_NUM_THREADS."""
    if _load and (wanted := _load.threads()) != torch.get_num_threads():
        torch.set_num_threads(wanted)
