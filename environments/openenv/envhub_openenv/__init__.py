"""The bridge to servers that speak the OpenEnv protocol."""

import envhub

__all__ = ["environment"]


def environment(target: str) -> type[envhub.Env]:
    """Return the class that plays the server at this address, or the equal servers at several, joined by commas."""
    from envhub_openenv import foreign, hosted
    from envhub_openenv.discovery import discover
    from envhub_openenv.sessions import Servers

    addresses, documents = discover(target)
    bind = hosted.bind if "envhub" in documents else foreign.bind
    return bind(Servers(addresses), documents)
