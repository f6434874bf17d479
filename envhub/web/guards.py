"""What keeps other sites, and markup in a transcript, away from the store."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def names_this_server(header: str, listening_on: str) -> bool:
    """Any site can point its own name at this machine, and would then count as the viewer's origin.

    So the Host header must hold an address or a name that is known to be ours. Its port is free, for tunnels.
    """
    parts = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?", header.lower())
    if parts is None:
        return False
    name = parts[1] or parts[2]
    if is_loopback(name) or name == listening_on.lower():
        return True
    return not is_loopback(listening_on) and (_address(name) is not None or name == socket.gethostname().lower())


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
