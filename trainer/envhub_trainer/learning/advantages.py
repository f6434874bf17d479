"""Group-relative advantages."""

import statistics
from collections.abc import Sequence

from envhub.sdk.trajectory import rewards_differ

_STD_FLOOR = 1e-4


def group_advantages(rewards: Sequence[float], scale: bool = True) -> list[float] | None:
    """Each reward less the group's mean, over its standard deviation if `scale`. None if the rewards are equal."""
    if not rewards_differ(rewards):
        return None
    mean = statistics.fmean(rewards)
    spread = statistics.stdev(rewards) + _STD_FLOOR if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]
