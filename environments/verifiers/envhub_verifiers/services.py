"""Servers that start with the first episode, and then stay."""

import asyncio
import atexit
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

_SECONDS_TO_STOP = 1.0


class Service:
    """Holds a context open in a task of its own, so that no episode's end closes it."""

    def __init__(self, context: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._context = context
        self._running: tuple[asyncio.Task[None], asyncio.Future[None]] | None = None
        atexit.register(self._stop)

    async def ready(self) -> None:
        """Start it, or start it again if it failed, or if envhub has replaced a blocked event loop."""
        loop = asyncio.get_running_loop()
        if self._running is None or self._running[0].done() or self._running[0].get_loop() is not loop:
            started = loop.create_future()
            self._running = loop.create_task(self._hold(started)), started
        await asyncio.shield(self._running[1])

    def _stop(self) -> None:
        """Let it end its processes and delete its files, while the event loop's thread still runs."""
        if self._running is None or (task := self._running[0]).done() or not task.get_loop().is_running():
            return
        stopped = threading.Event()
        task.get_loop().call_soon_threadsafe(task.add_done_callback, lambda _: stopped.set())
        task.get_loop().call_soon_threadsafe(task.cancel)
        stopped.wait(_SECONDS_TO_STOP)

    async def _hold(self, started: asyncio.Future[None]) -> None:
        try:
            async with self._context():
                started.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)
