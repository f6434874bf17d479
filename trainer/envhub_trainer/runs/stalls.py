"""Noticing that a run has stopped learning."""

from collections.abc import Mapping, Sequence
from typing import Any

_STEPS = 3
_GROUPS = 12
_LOW_ENTROPY = 0.15
_ENTROPY_FALL = 4


def diagnose(history: Sequence[Mapping[str, Any]]) -> str | None:
    """Why the latest steps had nothing to learn from. None if they had."""
    idle: list[Mapping[str, Any]] = []
    for metrics in reversed(history):
        if metrics["trained_groups"] or (len(idle) >= _STEPS and sum(one["groups"] for one in idle) >= _GROUPS):
            break
        idle.append(metrics)
    groups = sum(metrics["groups"] for metrics in idle)
    if len(idle) < _STEPS or groups < _GROUPS:
        return None
    entropy = sum(metrics["entropy"] for metrics in idle) / len(idle)
    fact = f"each of the last {groups} groups had equal rewards, so nothing is being learned"
    at_first = history[0]["entropy"]
    if entropy < max(_LOW_ENTROPY, at_first / _ENTROPY_FALL):
        return (
            f"The policy has collapsed onto one fixed rule: its entropy went from {at_first:.2f} to {entropy:.2f}, and "
            f"{fact}. Unless the task is solved, start again with a higher entropy_floor or a lower learning_rate."
        )
    return (
        f"No signal: the replies vary, but {fact}. If every rollout fails, use an easier setting, partial credit or a "
        "stronger model. If every one succeeds, use a harder setting."
    )
