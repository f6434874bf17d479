"""The worker process. Each instance of the environment gets a thread, as it does in the runner."""

import json
import os
import queue
import site
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

from envhub.errors import InfrastructureError
from envhub.hub.importing import import_class
from envhub.hub.isolation import wire
from envhub.hub.isolation.instance import Instance, describe_class
from envhub.hub.manifest import Manifest
from envhub.sdk.env import Env
from envhub.sdk.recording import Recording

_SECONDS_TO_CLOSE = 2.0
_Inbox = queue.SimpleQueue[dict[str, Any] | None]


class _Worker:
    def __init__(self, replies: BinaryIO) -> None:
        self._replies, self._writing = replies, threading.Lock()
        self._inboxes: dict[int, tuple[_Inbox, threading.Thread]] = {}
        self._questions: dict[int, _Inbox] = {}
        self._loaded: tuple[Manifest, type[Env]]

    def load(self, request: dict[str, Any]) -> None:
        """On the main thread, where a module may set signal handlers."""
        try:
            for folder in request["arguments"]["folders"]:
                site.addsitedir(folder)
            self._loaded = import_class(Manifest.model_validate(request["arguments"]["manifest"]))
            self._send({"id": request["id"], "value": describe_class(self._loaded[1])})
        except Exception as error:
            self._send({"id": request["id"], "error": wire.dump_error(error)})

    def serve(self, requests: BinaryIO) -> None:
        """Until envhub closes the pipe, or dies."""
        for line in requests:
            request = json.loads(line)
            if request["method"] == "answer":
                self._questions.pop(request["ticket"]).put(request["response"])
                continue
            number = request["instance"]
            if request["method"] == "create":
                inbox = _Inbox()
                self._inboxes[number] = inbox, threading.Thread(target=self._attend, args=[inbox], daemon=True)
                self._inboxes[number][1].start()
            if request["method"] == "release":
                self._inboxes.pop(number)[0].put(None)
            else:
                self._inboxes[number][0].put(request)
        for inbox, _ in self._inboxes.values():
            inbox.put(None)
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for _, thread in self._inboxes.values():
            thread.join(max(0.0, deadline - time.monotonic()))

    def _attend(self, inbox: _Inbox) -> None:
        instance, sent = Instance(*self._loaded), 0
        records: list[dict[str, Any]] = []
        reply: dict[str, Any] = {}

        def stand_in(source: str, asked: dict[str, Any]) -> dict[str, Any]:
            answer = _Inbox()
            self._questions[id(answer)] = answer
            self._send(reply | {"question": [source, asked], "ticket": id(answer)})
            if (response := answer.get()) is None:
                raise InfrastructureError(f"Nothing stands in for {source}.")
            return response

        with ExitStack() as episode:
            while request := inbox.get():
                if "recording" in request:
                    episode.close()
                    records, sent = [], 0
                    if how := request["recording"]:
                        recording = Recording(how["replay"], how["declared"], stand_in if how["stand_in"] else None)
                        episode.enter_context(recording.into(records))
                reply = {"id": request["id"]}
                try:
                    value = getattr(instance, request["method"])(**request["arguments"])
                    new = records[sent:]
                    self._send(reply | {"value": value, "state": instance.state(), "records": new})
                except BaseException as error:  # Also sys.exit(), which may not end the other episodes.
                    new = records[sent:]
                    self._send(reply | {"error": wire.dump_error(error), "records": new})
                sent += len(new)
        with suppress(Exception):
            instance.abandon()

    def _send(self, reply: dict[str, Any]) -> None:
        line = wire.encode(reply)
        with self._writing, suppress(BrokenPipeError):
            self._replies.write(line)
            self._replies.flush()


def main() -> None:
    # The pipes move aside, so that whatever the environment prints or reads cannot touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    worker = _Worker(replies)
    worker.load(json.loads(requests.readline()))
    worker.serve(requests)
    # Exit handlers get their chance, but a thread of the environment's may not keep an orphan alive.
    watchdog = threading.Timer(_SECONDS_TO_CLOSE, os._exit, [0])
    watchdog.daemon = True
    watchdog.start()


if __name__ == "__main__":
    main()
