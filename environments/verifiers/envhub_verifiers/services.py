"""Servers that start with the first episode, and then stay."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any


class Service:
    """Holds a context open in a task of its own, so that no episode's end closes it."""

    def __init__(self, context: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._context = context
        self._running: tuple[asyncio.Task[None], asyncio.Future[None]] | None = None

    async def ready(self) -> None:
        """Start it, or start it again if it failed, or if envhub has replaced a blocked event loop."""
        loop = asyncio.get_running_loop()
        if self._running is None or self._running[0].done() or self._running[0].get_loop() is not loop:
            started = loop.create_future()
            self._running = loop.create_task(self._hold(started)), started
        await asyncio.shield(self._running[1])

    async def _hold(self, started: asyncio.Future[None]) -> None:
        try:
            async with self._context():
                started.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)
