"""Group-relative advantages."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from envhub.sdk.trajectory import rewards_differ

_STD_FLOOR = 1e-4
_MEMORY = 100


def group_advantages(rewards: Sequence[float], scale: bool = True) -> list[float] | None:
    """Each reward less the group's mean, over its standard deviation if `scale`. None if the rewards are equal."""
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
        """Against the earlier rewards, or at first against each other. Also gives the baseline that follows."""
        after = self
        for reward in rewards:
            share, change = 1 / min(after.count + 1, _MEMORY), reward - after.mean
            variance = (1 - share) * (after.variance + share * change**2)
            after = Baseline(after.count + 1, after.mean + share * change, variance)
        mean, spread = self.mean if self.count else after.mean, after.variance**0.5 + _STD_FLOOR if scale else 1.0
        return [(reward - mean) / spread if rewards_differ([reward, mean]) else None for reward in rewards], after
