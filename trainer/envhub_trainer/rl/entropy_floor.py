"""Keeping a policy's entropy above a floor, so that it goes on trying other replies."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from envhub.sdk.trajectory import Tokens
from envhub_trainer.config import LossConfig, TrainConfig
from envhub_trainer.learning.datum import Datum, exploring_tokens
from envhub_trainer.rl.groups import RolloutGroup, tokens_of

_DEFAULT_FLOOR = 0.3
_AT_ONCE, _EACH_STEP = 0.8, 0.05
_LARGEST_WEIGHT = 1.0


def exploration(calls: Iterable[Tokens]) -> float:
    """Estimate the entropy of the tokens that can explore, by their mean surprise."""
    logprobs = [value for call in calls for value in call.logprobs[: exploring_tokens(call)]]
    return -math.fsum(logprobs) / len(logprobs) if logprobs else 0.0


class BonusController:
    """A proportional and integral controller for the weight of the spread bonus, which is 0 well above the floor."""

    def __init__(self, floor: float | None, entropies: Iterable[float] = ()) -> None:
        """`entropies` are those of the steps so far. With no `floor`, the first of them limits it."""
        self._floor, self._sum = floor, 0.0
        for entropy in entropies:
            self.weight(entropy)

    def weight(self, entropy: float) -> float:
        """Return the weight for a step whose rollouts had this entropy."""
        if self._floor is None:
            # Replies that are mostly fixed syntax, such as tool calls, have little entropy when all is well.
            self._floor = min(_DEFAULT_FLOOR, entropy / 3)
        if not self._floor:
            return 0.0
        shortfall = max(-1.0, 1 - entropy / self._floor)
        self._sum = _bounded(self._sum + _EACH_STEP * shortfall)
        return _bounded(self._sum + _AT_ONCE * shortfall)


class EntropyFloor:
    """Adds the spread bonus to a step's loss while its rollouts' entropy is under the floor."""

    def __init__(self, config: TrainConfig, history: Iterable[Mapping[str, Any]], explores: bool = True) -> None:
        """A run that follows a teacher alone has no need to explore, and the bonus would only fight the teacher."""
        entropies = (metrics["exploration"] for metrics in history if "exploration" in metrics)
        self._config, self._controller = config, BonusController(config.entropy_floor if explores else 0.0, entropies)
        self.metrics: dict[str, float] = {}
        """The latest step's."""

    def apply(self, groups: Sequence[RolloutGroup], data: Sequence[Datum]) -> tuple[list[Datum], LossConfig]:
        """Return what to train on, and the loss."""
        episodes = [tokens_of(episode) for group in groups for episode in group.trajectories if episode.is_trainable]
        entropy = exploration(call for calls in episodes for call in calls)
        weight = self._config.spread_weight + self._controller.weight(entropy)
        self.metrics = {"exploration": entropy, "spread_weight": weight}
        # A collapsed policy has only groups of equal rewards, so the bonus must reach those too.
        trained = {id(call) for datum in data for call in datum.calls}
        idle = [Datum.of(calls, 0.0) for calls in episodes if weight and trained.isdisjoint(map(id, calls))]
        return [*data, *idle], self._config.part(LossConfig, spread_weight=weight)


def _bounded(weight: float) -> float:
    return min(max(weight, 0.0), _LARGEST_WEIGHT)
