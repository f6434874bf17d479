"""Downloading a file over HTTPS, up to a limit."""

import os
from pathlib import Path

import httpx

from envhub.errors import EnvhubError, InputError, describe
from envhub.hub.sources.locations import Https

_SECONDS_OF_SILENCE = 30


def download(source: Https, file: Path, max_bytes: int, token_env: str | None = None) -> None:
    """`token_env` names a variable with a bearer token, which a redirect to another host does not get."""
    token = os.environ.get(token_env or "", "").strip()
    if token_env and not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{source} needs a token in the environment variable {token_env}.")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    too_large = InputError(f"{source} is over the limit of {max_bytes:,} bytes.")
    try:
        with (
            httpx.Client(follow_redirects=True, timeout=_SECONDS_OF_SILENCE, event_hooks={"request": [_secure]}) as web,
            web.stream("GET", source.url, headers=headers) as response,
            file.open("wb") as out,
        ):
            if not response.is_success:
                private = response.status_code in (401, 403, 404) and not token
                hint = " If it is private, add its registry with --token-env VARIABLE." if private else ""
                failure = InputError if response.is_client_error else EnvhubError
                raise failure(f"{source} answered with status {response.status_code}.{hint}")
            if int(response.headers.get("Content-Length", 0)) > max_bytes:
                raise too_large
            for chunk in response.iter_bytes():
                if out.tell() + len(chunk) > max_bytes:
                    raise too_large
                out.write(chunk)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise EnvhubError(f"Could not download {source}. {describe(error)}") from error


def _secure(request: httpx.Request) -> None:
    if request.url.scheme != "https":
        raise EnvhubError(f"The download was redirected to {request.url.host} without HTTPS, so it was not followed.")
