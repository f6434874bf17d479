"""Running authors' `async def` hooks from the synchronous `step`.

All of them share one background event loop. So an async client works across episodes, and `step` works inside a
caller's own running loop.
"""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}  # By process: threads do not survive fork.


def wait_for(awaitable: Awaitable[T]) -> T:
    """`resolve`, for what is known to be awaitable."""
    given: T | Awaitable[T] = awaitable
    return resolve(given)


def resolve(value: T | Awaitable[T]) -> T:
    """The result of a hook, whether it is `def` or `async def`."""
    if not inspect.isawaitable(value):
        return value
    loop, thread = _background_loop()
    if thread is threading.current_thread():  # An async hook steps another environment, and blocks the shared loop.
        with ThreadPoolExecutor(1) as pool:
            result, error = pool.submit(asyncio.run, _outcome(value)).result()
    else:
        running = asyncio.run_coroutine_threadsafe(_outcome(value), loop)
        try:
            while not running.done():  # In short waits, between which a thread that is given up can be ended.
                with suppress(TimeoutError):
                    running.result(1)
            result, error = running.result()
        finally:
            running.cancel()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def replace_loop_if_blocked(seconds: float) -> None:
    """One blocking call in an `async def` hook would otherwise hang every later hook too."""
    if current := _loops.get(os.getpid()):
        answered = threading.Event()
        current[0].call_soon_threadsafe(answered.set)
        if not answered.wait(seconds):
            with _lock:
                if _loops.get(os.getpid()) is current:
                    del _loops[os.getpid()]


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:  # A SystemExit would otherwise stop the loop, and hang every other episode.
        return None, error


def _background_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    with _lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            # The default pool is as small as the CPU, and would queue tools that use asyncio.to_thread.
            loop.set_default_executor(ThreadPoolExecutor(4096))
            thread = threading.Thread(target=loop.run_forever, name="envhub-async", daemon=True)
            thread.start()
            _loops[os.getpid()] = loop, thread
        return _loops[os.getpid()]
