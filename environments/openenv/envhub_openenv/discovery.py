"""Reading addresses, and asking the servers there what they serve."""

import logging
import os
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic_core import from_json

import envhub

KEY_VARIABLE = "OPENENV_API_KEY"
MAX_BYTES = 64 << 20
"""For one document or one message from a server."""
_SCHEMES = {"http": "http", "ws": "http", "https": "https", "wss": "https"}

log = logging.getLogger("envhub.openenv")


class _Unreachable(envhub.InfrastructureError):
    """Nothing answers there."""


def discover(target: str) -> tuple[list[str], dict[str, Any]]:
    """Return the addresses, and the documents that they agree on: `schema`, `metadata` and perhaps `envhub`."""
    addresses = list(dict.fromkeys(map(_read_address, target.split(","))))
    found, failures = {}, []
    for address in addresses:
        try:
            found[address] = _documents(address)
        except _Unreachable as error:
            failures.append(str(error))
    if not found:
        raise envhub.InfrastructureError(f"{' '.join(failures)} Start the server, or check the address.")
    for failure in failures:
        log.warning("%s Episodes go to the others until it answers.", failure)
    first, *others = found
    for other in others:
        if _identity(found[other]) != _identity(found[first]):
            raise envhub.InputError(f"{first} and {other} serve different environments, so they cannot share episodes.")
    return addresses, found[first]


def headers() -> dict[str, str]:
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        if not (key.isascii() and key.isprintable()):
            raise envhub.InputError(f"{KEY_VARIABLE} holds characters that no key has.")
        return {"Authorization": f"Bearer {key}"}
    return {}


def is_local(address: str) -> bool:
    """Tell whether it is this machine, which no proxy can reach."""
    host = urlsplit(address).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refused(address: str) -> envhub.InputError:
    return envhub.InputError(f"{address} refuses this client. Set {KEY_VARIABLE} to one of its keys.")


def _read_address(text: str) -> str:
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        sound = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0 and text.isprintable()
    except ValueError:
        sound = False
    if not sound or " " in text:
        raise envhub.InputError("An OpenEnv server's address looks like openenv:http://127.0.0.1:8000.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise envhub.InputError(f"An address is stored, so it may hold no password, query or #. Use {KEY_VARIABLE}.")
    return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/ws')}"


def _documents(address: str) -> dict[str, Any]:
    with httpx.Client(headers=headers(), timeout=30, trust_env=not is_local(address)) as client:
        found = {name: _get(client, address, name) for name in ("schema", "metadata", "envhub")}
    if not isinstance((found["schema"] or {}).get("action"), dict):
        raise envhub.InputError(f"{address} is no OpenEnv server: its /schema describes no action.")
    if "stamp" not in (found["envhub"] or {}):
        del found["envhub"]
    return found | {"metadata": found["metadata"] or {}}


def _get(client: httpx.Client, address: str, name: str) -> dict[str, Any] | None:
    """Return the JSON object at this route, or None if there is none."""
    body = bytearray()
    try:
        with client.stream("GET", f"{address}/{name}") as response:
            if response.status_code in (401, 403) and name == "schema":
                raise refused(address)
            if response.is_server_error:
                raise _Unreachable(f"{address}/{name} answers with status {response.status_code}.")
            if not response.is_success:
                return None
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_BYTES:
                    raise envhub.InputError(f"{address}/{name} is over the limit of {MAX_BYTES >> 20} MiB.")
    except httpx.HTTPError as error:
        raise _Unreachable(f"Cannot reach {address}: {error or type(error).__name__}.") from error
    try:
        document = from_json(body)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None


def _identity(documents: dict[str, Any]) -> Any:
    return documents["envhub"]["stamp"] if "envhub" in documents else (documents["schema"], documents["metadata"])
