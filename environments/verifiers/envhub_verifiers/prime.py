"""Keeping this process away from Prime's services, which verifiers uses by default."""

import os
import sys
import warnings
from typing import Any

IS_OFF = (
    "envhub turns Prime's endpoint and sandboxes off. Give a judge its own `base_url` and `api_key_var` in --set args."
)
_DOMAINS = ("pinference.ai", "primeintellect.ai")


def turn_off(refusing_url: str) -> None:
    """Point Prime's inference, sandboxes, tunnels and uploads at a route that refuses.

    Some defaults read no variable, so Prime's names also stop resolving, and bypass any proxy.
    """
    if os.environ.get("PRIME_INFERENCE_URL") == refusing_url:
        return
    os.environ.update(dict.fromkeys(("PRIME_INFERENCE_URL", "PRIME_API_BASE_URL", "PRIME_TRACES_URL"), refusing_url))
    if (direct := os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")) != "*":
        hosts = ",".join(filter(None, (direct, "127.0.0.1", *_DOMAINS)))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
    sys.addaudithook(_refuse_look_up)


def is_prime(host: str | bytes | None) -> bool:
    name = host.decode(errors="replace") if isinstance(host, bytes) else host or ""
    return f".{name.lower().rstrip('.')}".endswith(tuple(f".{domain}" for domain in _DOMAINS))


def _refuse_look_up(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo" and is_prime(arguments[0]):
        warnings.warn(IS_OFF, stacklevel=1)  # An HTTP client reports only that it could not connect.
        raise PermissionError(IS_OFF)
