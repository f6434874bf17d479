"""A loopback endpoint that stands where verifiers expects a model provider, and where it expects Prime's services."""

import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any

from aiohttp import web

from envhub_verifiers import prime
from envhub_verifiers.services import Service

Player = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]
"""Takes a chat completion request, and returns the response."""

_MAX_REQUEST_BYTES = 64 << 20

_players: dict[str, Player] = {}


@cache
def _listener() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=4096)


def url(route: str = "v1") -> str:
    return f"http://127.0.0.1:{_listener().getsockname()[1]}/{route}"


@contextmanager
def seated(player: Player) -> Iterator[str]:
    """Yield the name of the model that this player answers as. It is a secret, so it is the key too."""
    _players[name := f"envhub-{secrets.token_hex(16)}"] = player
    try:
        yield name
    finally:
        del _players[name]


@asynccontextmanager
async def _serving() -> AsyncIterator[None]:
    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_post("/v1/chat/completions", _complete)
    app.router.add_route("*", "/{rest:.*}", _refuse)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    try:
        await web.SockSite(runner, _listener().dup(), backlog=4096).start()
        yield
    finally:
        await runner.cleanup()


async def _complete(request: web.Request) -> web.Response:
    try:
        body = await request.json()
        if (player := _players.get(body["model"])) is None:
            return _error(404, "That model is not one of an episode under way.")
        return web.json_response(await player(body))
    except Exception as error:  # verifiers puts the text in the episode's error.
        return _error(400, str(error))


async def _refuse(request: web.Request) -> web.Response:
    return _error(400, prime.IS_OFF if request.path.startswith("/off") else "Only chat completions are served.")


def _error(status: int, text: str) -> web.Response:
    return web.json_response({"error": {"message": text}, "detail": text}, status=status)


service = Service(_serving)
