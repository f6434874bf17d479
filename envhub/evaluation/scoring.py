"""From a result's episodes to its scores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from envhub.evaluation.records import MOST_FAILURES, Claim, Exam, Scores
from envhub.evaluation.statistics import estimate, pass_all_k, pass_at_k
from envhub.sdk.trajectory import Usage, rewards_differ
from envhub.store.episodes import Played


@dataclass(frozen=True, slots=True)
class Outcome:
    """The little of an episode that scores need, so that a million fit in memory."""

    group: int
    failed: bool
    truncated: bool
    reward: float
    rewards: dict[str, float]
    metrics: dict[str, float]
    turns: int
    seconds: float
    usage: tuple[Usage, ...] | None

    @classmethod
    def of(cls, played: Played) -> "Outcome":
        one = played.trajectory
        usage = tuple(call.usage for call in one.calls if call.usage)
        seconds = sum(call.seconds for call in one.calls)
        known = usage if len(usage) == len(one.calls) else None
        failed, truncated = one.error is not None, one.truncated is not None
        return cls(
            played.group, failed, truncated, one.reward, one.rewards, one.metrics, len(one.calls), seconds, known
        )


def score(claim: Claim, outcomes: Sequence[Outcome]) -> tuple[Scores, list[float | None]]:
    """The scores, and each task's mean reward. Every task weighs the same, however many of its rollouts failed."""
    exam, planned = claim.exam, claim.exam.tasks * claim.rollouts
    sound = [one for one in outcomes if not one.failed]
    by_task: dict[int, list[Outcome]] = {}
    for one in sound:
        by_task.setdefault(one.group, []).append(one)
    groups = list(by_task.values())
    means = {task: math.fsum(one.reward for one in group) / len(group) for task, group in by_task.items()}
    reward = estimate([means[task] for task in sorted(means)], exam.bounds) if means else None
    passes = [(sum(_passed(one, exam) for one in group), len(group)) for group in groups]
    sizes = sorted({2**power for power in range(claim.rollouts.bit_length())} | {claim.rollouts})
    enough = {k: rows for k in sizes if (rows := [row for row in passes if row[1] >= k])}
    usages = [one.usage for one in sound if one.usage is not None]
    latency = np.percentile([one.seconds for one in sound], [50, 95]).tolist() if sound else [None, None]
    scores = Scores(
        episodes=len(outcomes),
        errors=len(outcomes) - len(sound),
        missing=planned - len(outcomes),
        truncated=sum(one.truncated for one in sound),
        complete=len(outcomes) == planned and planned - len(sound) <= MOST_FAILURES * planned,
        reward=reward.mean if reward else None,
        ci95=reward.ci95 if reward else None,
        success_ci95=estimate(sorted(won / tries for won, tries in passes), (0, 1)).ci95 if passes else None,
        metrics=_task_means(groups, "metrics"),
        rewards=_task_means(groups, "rewards"),
        pass_at={k: math.fsum(pass_at_k(*row, k) for row in rows) / len(rows) for k, rows in enough.items()},
        pass_all={k: math.fsum(pass_all_k(*row, k) for row in rows) / len(rows) for k, rows in enough.items()},
        learnable=_mean(rewards_differ([one.reward for one in group]) for group in groups if len(group) > 1),
        turns=_mean(one.turns for one in sound),
        input_tokens=_mean(sum(call.input for call in usage) for usage in usages),
        output_tokens=_mean(sum(call.output for call in usage) for usage in usages),
        without_usage=len(sound) - len(usages),
        latency_p50=latency[0],
        latency_p95=latency[1],
    )
    return scores, [means.get(task) for task in range(exam.tasks)]


def _passed(outcome: Outcome, exam: Exam) -> bool:
    if exam.success_metric is not None:
        return outcome.metrics.get(exam.success_metric, 0.0) >= 1
    return outcome.reward >= exam.bounds[1] - 1e-9


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return math.fsum(listed) / len(listed) if listed else None


def _task_means(groups: list[list[Outcome]], field: str) -> dict[str, float]:
    shares: dict[str, list[float]] = {}
    for group in groups:
        for one in group:
            for name, value in getattr(one, field).items():
                shares.setdefault(name, []).append(value / len(group))
    return {name: math.fsum(shares[name]) / len(groups) for name in sorted(shares)}
