"""A real training server, in a thread or in a process of its own."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import uvicorn

from envhub.web.keys import Keys
from envhub.web.ports import address, listen
from envhub_trainer.run.trained import find_trained
from envhub_trainer.server.app import create_app
from envhub_trainer.server.config import ServeConfig
from envhub_trainer.server.service import running


@contextmanager
def in_thread(model, keys=None, **settings):
    config = ServeConfig(model=model, **settings)
    with listen("127.0.0.1", 0) as listener, running(config, print, find_trained(model or "")) as service:
        server = uvicorn.Server(uvicorn.Config(create_app(service, Keys(keys)), log_level="warning", lifespan="off"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = address(listener)
        thread.start()
        try:
            yield url, service
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def in_process(*arguments):
    command = [sys.executable, "-m", "envhub", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            while not (found := re.search(r"Serving at (\S+)/v1", line := process.stderr.readline())):
                assert line, "".join(said)
                said.append(line)
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield found[1], process
        finally:
            process.kill()
