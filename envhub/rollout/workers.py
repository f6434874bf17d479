"""Threads for code that may hang.

They are daemons, unlike an executor's, so the process can exit while a tool hangs. A job that stays too long inside
`timed()` fails with `Hung`, and a new thread takes the place of its own.
"""

import ctypes
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from envhub.errors import InfrastructureError
from envhub.sdk.awaiting import replace_loop_if_blocked

T = TypeVar("T")

_SECONDS_TO_CLOSE = 2.0
_current = threading.local()


class Hung(InfrastructureError):
    """A job ran out of time."""

    def __init__(self, timeout: float) -> None:
        super().__init__(f"the environment gave no answer in {timeout:g} s")


class _Abandoned(BaseException):
    """Ends a hung job, past the `except Exception` of an author's retry loop."""


@dataclass(eq=False)
class _Job:
    run: Callable[[], Any]
    result: Future[Any] = field(default_factory=Future)
    timed_since: float | None = None


@contextmanager
def timed() -> Iterator[None]:
    """Hold this block to the time limit of the workers that run it, if there is one."""
    job = getattr(_current, "job", None) or _Job(lambda: None)
    job.timed_since = time.monotonic()
    try:
        yield
    finally:
        job.timed_since = None


def heartbeat() -> None:
    """Start `env_timeout` afresh for the call under way on this thread, which is waiting its turn and has not hung."""
    job = getattr(_current, "job", None)
    if job and job.timed_since is not None:
        job.timed_since = time.monotonic()


class Workers:
    def __init__(self, size: int, timeout: float | None = None) -> None:
        self._size, self._timeout = size, timeout
        self._waiting: deque[_Job] = deque()
        self._threads: dict[threading.Thread, _Job | None] = {}
        self._lock = threading.Lock()
        self.closed = threading.Event()
        if timeout is not None:
            threading.Thread(target=self._watch, args=(timeout,), name="envhub-watchdog", daemon=True).start()

    def submit(self, run: Callable[[], T]) -> Future[T]:
        job = _Job(run)
        with self._lock:
            self._waiting.append(job)
            if self.closed.is_set():
                self._cancel_waiting()
            else:
                self._start_thread()
        return job.result

    def close(self) -> None:
        """Cancel the jobs that have not begun, and give the others a moment to clean up."""
        with self._lock:
            self.closed.set()
            self._cancel_waiting()
            threads = list(self._threads)
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _cancel_waiting(self) -> None:
        while self._waiting:
            self._waiting.pop().result.cancel()

    def _start_thread(self) -> None:
        if self._waiting and len(self._threads) < self._size:
            thread = threading.Thread(target=self._work, name="envhub-worker", daemon=True)
            self._threads[thread] = None
            thread.start()

    def _work(self) -> None:
        with suppress(_Abandoned):
            while job := self._next():
                _current.job = job
                settle: Callable[[Any], None]
                try:
                    outcome, settle = job.run(), job.result.set_result
                except BaseException as error:
                    outcome, settle = error, job.result.set_exception
                with self._lock:
                    if threading.current_thread() not in self._threads:
                        return
                settle(outcome)

    def _next(self) -> _Job | None:
        with self._lock:
            while self._waiting:
                if (job := self._waiting.popleft()).result.set_running_or_notify_cancel():
                    self._threads[threading.current_thread()] = job
                    return job
            del self._threads[threading.current_thread()]
            return None

    def _watch(self, timeout: float) -> None:
        while not self.closed.wait(min(1.0, timeout / 4)):
            self._give_up_on_hung(timeout)

    def _give_up_on_hung(self, timeout: float) -> None:
        # Apart from the loop, so that no job outlives it here: a daemon that frees a model at exit aborts the process.
        hung = []
        with self._lock:
            for thread, job in list(self._threads.items()):
                if job and (since := job.timed_since) is not None and time.monotonic() - since > timeout:
                    hung.append(job)
                    del self._threads[thread]
                    _interrupt(thread)
                    self._start_thread()
        if hung:
            replace_loop_if_blocked(min(timeout, 5.0))
        for job in hung:
            job.result.set_exception(Hung(timeout))


class TimedThread:
    """Runs calls one after another on one thread, for an environment that is driven by hand, outside any pool."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._hung = timeout, False
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="envhub-worker", daemon=True)
        self._thread.start()

    def call(self, run: Callable[[], T]) -> T:
        """Return what `run` does. Once one call has hung, every later one fails at once."""
        job = _Job(run)
        if not self._hung:
            self._jobs.put(job)
            self._hung = True  # It stays so if Ctrl-C ends the wait.
            self._hung = not wait([job.result], self._timeout).done
        if self._hung:
            raise Hung(self._timeout)
        value: T = job.result.result()
        return value

    def close(self) -> None:
        self._jobs.put(None)
        if self._hung:
            _interrupt(self._thread)

    def _work(self) -> None:
        with suppress(_Abandoned):
            while job := self._jobs.get():
                try:
                    job.result.set_result(job.run())
                except BaseException as error:
                    job.result.set_exception(error)


def _interrupt(thread: threading.Thread) -> None:
    """An endless loop would otherwise compete for the interpreter for the rest of the run."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned))
