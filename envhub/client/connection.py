"""Requests to the training server, through restarts and busy moments."""

import asyncio
import os
import time
from typing import Any

import httpx

from envhub.errors import EnvhubError, InputError, redact
from envhub.validation import plain_url

DEFAULT_URL = "http://127.0.0.1:8471"
KEY_VARIABLE = "ENVHUB_API_KEY"
_LONGEST_WAIT = 4.0


class ServerError(EnvhubError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if the server answered."""


class Connection:
    def __init__(self, url: str | None, api_key: str | None, patience: float) -> None:
        self.url = plain_url(url or os.environ.get("ENVHUB_SERVER") or DEFAULT_URL).removesuffix("/v1")
        self.key = (api_key or os.environ.get(KEY_VARIABLE, "")).strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError("The server's key holds characters that no key has.")
        self.is_local = httpx.URL(self.url).host in ("localhost", "127.0.0.1", "::1")
        self._patience, self._answered = patience, False
        self.http = httpx.AsyncClient(
            base_url=f"{self.url}/v1",
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            timeout=httpx.Timeout(120, connect=10),
            trust_env=not self.is_local,
        )

    async def json(self, method: str, route: str, **options: Any) -> Any:
        try:
            response = await self.send(method, route, **options)
        except (ValueError, TypeError) as error:
            raise InputError(f"That cannot be sent to the server: {error}.") from error
        try:
            return response.json()
        except ValueError:
            raise ServerError(f"{self.url} does not answer as `envhub serve` does.") from None

    async def send(self, method: str, route: str, **options: Any) -> httpx.Response:
        """Every route may be asked twice, so a request that is lost or told to wait goes again."""
        deadline, wait = time.monotonic() + self._patience, 0.1
        while True:
            try:
                response = await self.http.request(method, route, **options)
                self._answered = True
                if response.status_code not in (429, 502, 503, 504) or time.monotonic() >= deadline:
                    return self._checked(response)
            except httpx.TransportError as error:
                if not self._answered or time.monotonic() >= deadline:
                    cause = redact(str(error)) or type(error).__name__
                    raise ServerError(f"Cannot reach {self.url} ({cause}). Start it with `envhub serve`.") from error
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        try:
            said = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            said = " ".join(response.text.split())[:300]
        hint = f" Put the key in {KEY_VARIABLE}." if response.status_code == 401 else ""
        raise ServerError(f"{self.url} answered {response.status_code}: {said}{hint}", response.status_code)
