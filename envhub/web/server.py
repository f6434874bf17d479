"""Serving the viewer."""

import logging

import uvicorn

from envhub.web.app import create_app
from envhub.web.guards import is_loopback

log = logging.getLogger(__name__)


def create_server(host: str) -> uvicorn.Server:
    if not is_loopback(host):
        log.warning("The viewer has no login: whoever can reach %s can read every transcript.", host)
    config = uvicorn.Config(
        create_app(host),
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(config)
