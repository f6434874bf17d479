"""The host's socket: who is let in, and a thread for each session."""

import asyncio
import json
import logging
import queue
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from envhub.errors import describe
from envhub.hosting.description import describe_environment
from envhub.hosting.protocol import MAX_MESSAGE_BYTES, error_message, schemas
from envhub.hosting.session import Session
from envhub.hub.loading import Environment
from envhub.rollout.pool import DEFAULT_ENV_TIMEOUT, EnvTimeout
from envhub.rollout.workers import Workers, timed
from envhub.web.guards import names_this_server
from envhub.web.keys import Keys

log = logging.getLogger(__name__)
_library_log = logging.Logger("websockets", logging.CRITICAL)
"""At any lower level, it prints a traceback for each stray request, and keys when debugging."""

_Inbox = queue.SimpleQueue[str | bytes | None]


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_sessions: int = Field(default=512, ge=1, le=4096)
    idle_timeout: EnvTimeout = 1800.0
    env_timeout: EnvTimeout = DEFAULT_ENV_TIMEOUT


class Host:
    def __init__(self, env: Environment, limits: Limits, keys: Keys) -> None:
        self._env, self._limits, self._keys = env, limits, keys
        description = describe_environment(env, limits.env_timeout)
        self._stamp, self._sessions = description.stamp, 0
        stated = limits.model_dump() | {"max_message_bytes": MAX_MESSAGE_BYTES}
        documents = {
            "/health": {"status": "healthy"},
            "/metadata": description.metadata,
            "/schema": schemas(),
            "/envhub": description.declared | {"limits": stated},
        }
        self._documents = {path: json.dumps(document) for path, document in documents.items()}

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        with closing(Workers(self._limits.max_sessions, self._limits.env_timeout)) as workers:
            async with serve(
                partial(self._connect, workers),
                sock=listener,
                backlog=4096,
                process_request=self._admit,
                max_size=MAX_MESSAGE_BYTES,
                max_queue=1,
                compression=None,
                ping_timeout=None,  # A busy trainer may answer late. The idle time-out ends one that is gone.
                close_timeout=2,
                server_header=None,
                logger=_library_log,
            ):
                yield

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer a plain request, or refuse it. None lets a session begin."""
        path = request.path.partition("?")[0]

        def header(name: str) -> str:
            return ",".join(request.headers.get_all(name))

        def refuse(status: int, reason: str) -> Response:
            return _json_response(connection, status, json.dumps({"detail": reason}))

        # Any page may open a WebSocket to any address. Browsers mark it, and a page can point its own name here.
        from_page = "origin" in request.headers or header("sec-fetch-site") not in ("", "none", "same-origin")
        if from_page or not (self._keys or names_this_server(header("host"), "127.0.0.1")):
            return refuse(403, "This server takes no requests from web pages, or under another host's name.")
        if path != "/health" and self._keys.owner(header("authorization")) is None:
            return refuse(401, "The API key is missing or wrong.")
        if path in self._documents:
            return _json_response(connection, 200, self._documents[path])
        return None if path == "/ws" else refuse(404, f"The routes are /ws, {', '.join(self._documents)}.")

    async def _connect(self, workers: Workers, connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            if self._sessions >= (most := self._limits.max_sessions):
                text = f"All {most} sessions are in use. Try again, or raise the host's --max-sessions."
                await _send_error(connection, "CAPACITY_REACHED", text, active_sessions=most, max_sessions=most)
                return
            self._sessions += 1
            try:
                await self._converse(workers, connection)
            finally:
                self._sessions -= 1

    async def _converse(self, workers: Workers, connection: ServerConnection) -> None:
        loop, inbox = asyncio.get_running_loop(), _Inbox()
        replies = asyncio.Queue[bytes | None]()

        def reply(answer: bytes | None) -> None:
            with suppress(RuntimeError):  # The host has stopped.
                loop.call_soon_threadsafe(replies.put_nowait, answer)

        job = workers.submit(partial(self._attend, inbox, reply))
        job.add_done_callback(lambda _: reply(None))
        # A client that stops reading is idle too, so one time-out covers sending and receiving.
        try:
            answer: bytes | None = b""
            while answer is not None:
                async with asyncio.timeout(self._limits.idle_timeout):
                    if answer:
                        await connection.send(answer, text=True)
                    inbox.put(await connection.recv())
                answer = await replies.get()
        except TimeoutError:
            text = f"The session was idle for {self._limits.idle_timeout:g} s, which is the host's --idle-timeout."
            await _send_error(connection, "SESSION_ERROR", text)
        finally:
            inbox.put(None)
        if job.done() and not job.cancelled() and (error := job.exception()):
            log.warning("A session of %s failed. %s", self._env.name, describe(error))
            await _send_error(connection, "SESSION_ERROR", describe(error))

    def _attend(self, inbox: _Inbox, reply: Callable[[bytes], None]) -> None:
        session = Session(self._env, self._stamp)
        try:
            while (raw := inbox.get()) is not None:
                with timed():
                    answer = session.answer(raw)
                if answer is None:
                    return
                reply(answer)
        finally:
            with timed():
                session.close()


def _json_response(connection: ServerConnection, status: int, body: str) -> Response:
    response = connection.respond(HTTPStatus(status), body)
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = "application/json"
    return response


async def _send_error(connection: ServerConnection, code: str, text: str, **facts: Any) -> None:
    try:
        await asyncio.wait_for(connection.send(json.dumps(error_message(code, text, **facts))), 2)
    except TimeoutError:
        connection.transport.abort()
