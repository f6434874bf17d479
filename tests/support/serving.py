"""A real training server, in a thread or in a process of its own."""

import threading
from contextlib import contextmanager

import uvicorn

from envhub.web.keys import Keys
from envhub.web.ports import address, listen
from envhub_trainer.export.trained import find_trained
from envhub_trainer.server.app import create_app
from envhub_trainer.server.config import ServeConfig
from envhub_trainer.server.service import running
from server_process import server_process


@contextmanager
def in_thread(model, keys=None, **settings):
    config = ServeConfig(model=model, **settings)
    with listen("127.0.0.1", 0) as listener, running(config, print, find_trained(model or "")) as service:
        # As in `serve`, a request that still waits does not hold up the end.
        options = {"log_level": "warning", "lifespan": "off", "timeout_graceful_shutdown": 5}
        server = uvicorn.Server(uvicorn.Config(create_app(service, Keys(keys)), **options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = address(listener)
        thread.start()
        try:
            yield url, service
        finally:
            server.should_exit = True
            thread.join()


def in_process(*arguments):
    return server_process("serve", r"Serving at (\S+)/v1", *arguments)
