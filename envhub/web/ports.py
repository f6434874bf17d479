"""Listening on a port."""

import errno
import os
import socket

from envhub.errors import EnvhubError, InputError


def listen(host: str, port: int) -> socket.socket:
    """Done here and not by uvicorn, so that a failure is one line, and port 0's number is known."""
    if not host.strip():
        raise InputError("--host is empty. Leave it out to serve this machine only.")
    try:
        # IPv4 first: `localhost` often lists ::1 too, where IPv6 is switched off.
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(place, family=family)
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"{host[:120]!r} is not an address. --host takes one such as 127.0.0.1.") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise EnvhubError(f"Port {port} is in use. Give another with --port, or 0 for any free one.") from error
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Change --host or --port.") from error
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
