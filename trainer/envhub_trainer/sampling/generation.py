"""One reply, while the local sampler draws it."""

import random
from concurrent.futures import Future

from envhub.sdk.trajectory import Tokens
from envhub_trainer.sampling.sampler import Cancelled, Decode, Request, TokenStream


class Generation:
    def __init__(self, request: Request, decode: Decode) -> None:
        self.request, self._decode = request, decode
        self.draws = random.Random(request.seed)
        self.result = Future[Tokens]()
        self.sampled: list[int] = []
        self._logprobs: list[float] = []
        self._stream = TokenStream(request)
        self._error: Exception | None = None

    def restarted(self) -> "Generation":
        """Return this job with nothing drawn yet, for the same caller."""
        fresh = Generation(self.request, self._decode)
        fresh.result, fresh._stream = self.result, self._stream
        return fresh

    def add(self, token: int, logprob: float) -> None:
        try:
            self._stream.send(len(self.sampled), token, logprob)
        except Exception as error:  # It is this caller's, and the rest of the batch goes on.
            self._error = error
        self.sampled.append(token)
        self._logprobs.append(logprob)

    def settle(self, version: int) -> bool:
        """Give the caller its reply or its error, if there is one yet, and tell whether there was."""
        request = self.request
        if self._error:
            self.result.set_exception(self._error)
        elif self._has_ended():
            drawn = tuple(self.sampled), tuple(self._logprobs)
            self.result.set_result(Tokens(request.prompt, *drawn, version, request.temperature or 1.0))
        elif request.is_cancelled:
            self.result.set_exception(Cancelled())
        return self.result.done()

    def _has_ended(self) -> bool:
        request = self.request
        if self.sampled[-1] in request.stop_ids or len(self.sampled) >= request.max_tokens:
            return True
        return any(stop in self._decode(self.sampled[-len(stop.encode()) - 1 :]) for stop in request.stop)
