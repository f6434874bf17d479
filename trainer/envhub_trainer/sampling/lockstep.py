"""Sampling in waves that do not depend on timing.

In 16 bits, a reply's rounding depends on what else is decoded beside it, and now and then that changes a token. So
requests wait until every episode under way has made one or ended, and then go to the sampler together, in one order.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from envhub.sdk.trajectory import Tokens
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.sampler import Request

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0
"""How long an idle sampler waits for a slow environment. Past that, no request waits again."""


@dataclass
class _Parked:
    request: Request
    reply: Future[Tokens] | None = None


class Lockstep:
    def __init__(self, sampler: LocalSampler, concurrency: int) -> None:
        self.max_context = sampler.max_context
        self._sampler, self._concurrency = sampler, concurrency
        self._changed = threading.Condition()
        self._parked: list[_Parked] = []
        self._episodes = [0]
        self._decoding, self._last_change = 0, 0.0

    @contextmanager
    def counting(self) -> Iterator[Callable[[int], None]]:
        """Yield the function that adds to the number of episodes under way. Outside this block, no request waits."""
        self._sampler.forget()
        self._episodes = episodes = [0]
        try:
            yield partial(self._add, episodes)
        finally:
            self._episodes = [0]
            self._add(episodes, 0)
        self._sampler.forget()  # The learner has a use for its memory.

    def sample(self, request: Request) -> Tokens:
        with self._changed:
            self._parked.append(own := _Parked(request))
            self._last_change = time.monotonic()
            while own.reply is None:
                patience = PATIENCE_SECONDS - (0 if self._decoding else time.monotonic() - self._last_change)
                if self._is_complete():
                    self._release()
                elif patience <= 0:
                    self._concurrency = 0  # Episodes may be queueing for something, and would stall every wave.
                    log.warning("A slow environment ends sampling in lockstep, so this run may not repeat exactly.")
                else:
                    self._changed.wait(patience)
        try:
            return own.reply.result()
        finally:
            with self._changed:
                self._decoding, self._last_change = self._decoding - 1, time.monotonic()

    def _is_complete(self) -> bool:
        return len(self._parked) >= min(self._episodes[0], self._concurrency)

    def _add(self, episodes: list[int], change: int) -> None:
        with self._changed:
            episodes[0] += change
            if self._is_complete():
                self._changed.notify_all()

    def _release(self) -> None:
        wave = sorted(self._parked, key=lambda parked: (parked.request.prompt, parked.request.seed))
        try:
            replies = self._sampler.submit([parked.request for parked in wave])
        except Exception as error:
            replies = [failed := Future[Tokens]()] * len(wave)
            failed.set_exception(error)
        for parked, reply in zip(wave, replies, strict=True):
            parked.reply = reply
        self._parked, self._decoding = [], self._decoding + len(wave)
        self._changed.notify_all()
