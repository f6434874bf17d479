"""Credit assignment: from the scores of one task's rollouts to the data that the learner takes."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import sub
from typing import TypeAlias

from envhub.sdk.messages import Observation
from envhub.sdk.trajectory import Call, Tokens, Trajectory, rewards_differ
from envhub_trainer.config import TrainConfig
from envhub_trainer.learning.datum import Datum

_STD_FLOOR = 1e-4
_MEMORY = 100


@dataclass(frozen=True)
class Rollout:
    """One scored episode of a group."""

    calls: Sequence[Tokens]
    """The tokens of each turn."""
    score: float
    """Its reward, or what `score_group` or a ranking judge made of it."""
    trajectory: Trajectory | None = None
    """Its messages, and the reward of each turn. A server's job has none."""

    def datum(self, advantage: float | Sequence[float]) -> Datum:
        """Give one advantage to the whole episode, or one to each turn."""
        return Datum.of(self.calls, advantage)


Credit: TypeAlias = Callable[[Sequence[Rollout]], Iterable[Datum]]


def episode_credit(group: Sequence[Rollout], scale: bool = True) -> list[Datum]:
    """Give every token its episode's advantage over the group, as GRPO does. Equal scores give no data."""
    advantages = group_advantages([rollout.score for rollout in group], scale) or ()
    return [rollout.datum(advantage) for rollout, advantage in zip(group, advantages, strict=False) if rollout.calls]


def turn_credit(group: Sequence[Rollout], scale: bool = True, apart: bool = False) -> list[Datum]:
    """Give each turn its own advantage, or no data if all are 0. With `apart`, each turn is a Datum of its own."""
    advantages = turn_advantages(group, scale)
    if not any(map(any, advantages)):
        return []
    data = []
    for rollout, own in zip(group, advantages, strict=True):
        turns = zip(rollout.calls, own, strict=True)
        data += [Datum.of([call], advantage) for call, advantage in turns] if apart else [rollout.datum(own)]
    return data


def turn_advantages(group: Sequence[Rollout], scale: bool = True) -> list[list[float]]:
    """Compare the return from each turn on with those of the group's calls that saw the same observation, as in GiGPO.

    A turn whose observation no other episode saw keeps its episode's advantage.
    """
    of_episodes = group_advantages([rollout.score for rollout in group], scale) or [0.0] * len(group)
    advantages = [[advantage] * len(rollout.calls) for rollout, advantage in zip(group, of_episodes, strict=True)]
    # A judge's score is not on the scale of the turns' rewards, so it counts as paid at the end.
    is_rescored = any(rollout.trajectory and rollout.score != rollout.trajectory.reward for rollout in group)
    visits: dict[Observation, dict[tuple[int, int], float]] = defaultdict(dict)
    for episode, rollout in enumerate(group):
        calls = _sampled_calls(rollout)
        # Counted down from the score, because the penalty for an episode that is cut short may belong to no call.
        returns = accumulate((0.0 if is_rescored else call.reward for call in calls), sub, initial=rollout.score)
        for turn, (call, to_come) in enumerate(zip(calls, returns, strict=False)):
            visits[call.observation][episode, turn] = to_come
    for alike in visits.values():
        if len({episode for episode, _ in alike}) > 1:
            compared = group_advantages(list(alike.values()), scale) or [0.0] * len(alike)
            for (episode, turn), advantage in zip(alike, compared, strict=True):
                advantages[episode][turn] = advantage
    return advantages


def _sampled_calls(rollout: Rollout) -> list[Call]:
    return [call for call in rollout.trajectory.calls if call.tokens] if rollout.trajectory else []


def find_credit(config: TrainConfig) -> Credit:
    if config.credit == "turn":  # A server takes one advantage for each Datum.
        return partial(turn_credit, scale=config.scales_advantages, apart=bool(config.server))
    return config.credit if callable(config.credit) else partial(episode_credit, scale=config.scales_advantages)


def group_advantages(rewards: Sequence[float], scale: bool = True) -> list[float] | None:
    """Subtract the mean reward, and divide by the standard deviation if `scale`. None if the rewards are equal."""
    if not rewards_differ(rewards):
        return None
    mean = statistics.fmean(rewards)
    spread = statistics.stdev(rewards) + _STD_FLOOR if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]


@dataclass(frozen=True)
class Baseline:
    """The running mean and variance of rewards that came in no group. It remembers about the last hundred."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def advantages(self, rewards: Sequence[float], scale: bool) -> tuple[list[float | None], "Baseline"]:
        """Compare with the earlier rewards, or at first with each other. Also gives the baseline that follows."""
        after = self
        for reward in rewards:
            share, change = 1 / min(after.count + 1, _MEMORY), reward - after.mean
            variance = (1 - share) * (after.variance + share * change**2)
            after = Baseline(after.count + 1, after.mean + share * change, variance)
        mean, spread = self.mean if self.count else after.mean, after.variance**0.5 + _STD_FLOOR if scale else 1.0
        return [(reward - mean) / spread if rewards_differ([reward, mean]) else None for reward in rewards], after
