"""Group-relative advantages."""

import math
import statistics
from collections.abc import Sequence

_RESIDUE = 1e-6
_STD_FLOOR = 1e-4


def group_advantages(rewards: Sequence[float], scale: bool = True) -> list[float] | None:
    """Each reward less the group's mean, over its standard deviation if `scale`. None if the rewards are equal.

    Rewards count as equal within a part in a million, so that 0.1 + 0.2 never beats 0.3, in float32 either.
    """
    if len(rewards) < 2 or math.isclose(min(rewards), max(rewards), rel_tol=_RESIDUE, abs_tol=_RESIDUE / 10):
        return None
    mean = statistics.fmean(rewards)
    spread = statistics.stdev(rewards) + _STD_FLOOR if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]
