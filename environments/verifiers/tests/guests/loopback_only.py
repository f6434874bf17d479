"""An audit hook for every Python of a venv. It notes each address that is asked for, and refuses all but loopback."""

import sys
from pathlib import Path


def _watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0]
    elif event == "subprocess.Popen" and arguments[0] != sys.executable:
        if arguments[0] in ("echo", "true", "uname") or (arguments[0] == "git" and "rev-parse" in arguments[1]):
            return  # None of these uses the network.
        host = f"the program {Path(arguments[0]).name}"
    else:
        return
    with Path(sys.prefix, "asked.log").open("a") as log:
        print(host, file=log)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise PermissionError(f"{host} is not allowed")


sys.addaudithook(_watch)
