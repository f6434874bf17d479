"""Averages over episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from envhub.sdk.trajectory import Trajectory


@dataclass(frozen=True)
class Summary:
    """Means over the episodes that did not fail. One that lacks a metric counts as 0, so no rate skips hard cases."""

    reward: float | None
    metrics: dict[str, float]
    rewards: dict[str, float]
    episodes: int
    errors: int
    truncated: int


def summarize(trajectories: Sequence[Trajectory]) -> Summary:
    scored = [trajectory for trajectory in trajectories if trajectory.error is None]
    return Summary(
        reward=math.fsum(trajectory.reward for trajectory in scored) / len(scored) if scored else None,
        metrics=_means([trajectory.metrics for trajectory in scored]),
        rewards=_means([trajectory.rewards for trajectory in scored]),
        episodes=len(trajectories),
        errors=len(trajectories) - len(scored),
        truncated=sum(trajectory.truncated is not None for trajectory in scored),
    )


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: math.fsum(row.get(name, 0.0) for row in rows) / len(rows) for name in names}
