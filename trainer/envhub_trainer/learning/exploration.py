"""Keeping a policy's entropy above a floor, so that it goes on trying other replies."""

import math
from collections.abc import Iterable

from envhub.sdk.trajectory import Tokens

_DEFAULT_FLOOR = 0.3
_AT_ONCE, _EACH_STEP = 0.8, 0.05
_LARGEST_WEIGHT = 1.0


def explored(call: Tokens) -> int:
    """How many of a reply's first tokens count. Its last does not, or rambling on would pass for trying something."""
    return max(1, len(call.sampled) - 1)


def exploration(calls: Iterable[Tokens]) -> float:
    """The entropy of the tokens that count, estimated by their mean surprise."""
    logprobs = [value for call in calls for value in call.logprobs[: explored(call)]]
    return -math.fsum(logprobs) / len(logprobs) if logprobs else 0.0


class EntropyFloor:
    """A proportional and integral controller for the weight of the spread bonus, which is 0 well above the floor."""

    def __init__(self, floor: float | None, entropies: Iterable[float] = ()) -> None:
        """`entropies` are those of the steps so far. With no `floor`, the first of them limits it."""
        self._floor, self._sum = floor, 0.0
        for entropy in entropies:
            self.weight(entropy)

    def weight(self, entropy: float) -> float:
        """For the next step, whose rollouts had this entropy."""
        if self._floor is None:
            # Replies that are mostly fixed syntax, such as tool calls, have little entropy when all is well.
            self._floor = min(_DEFAULT_FLOOR, entropy / 3)
        if not self._floor:
            return 0.0
        shortfall = max(-1.0, 1 - entropy / self._floor)
        self._sum = _bounded(self._sum + _EACH_STEP * shortfall)
        return _bounded(self._sum + _AT_ONCE * shortfall)


def _bounded(weight: float) -> float:
    return min(max(weight, 0.0), _LARGEST_WEIGHT)
