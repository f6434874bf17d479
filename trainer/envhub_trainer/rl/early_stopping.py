"""Deciding from its latest steps that a run should not go on."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from envhub.errors import EnvhubError
from envhub.hub.loading import Environment
from envhub.parts.ranking import JudgeReport
from envhub.terminal import counted
from envhub_trainer.config import TrainConfig
from envhub_trainer.rl.groups import RolloutGroup

_IN_A_ROW = 3
_ERROR_WINDOW = 5
_STALL_STEPS, _STALL_GROUPS = 3, 12
_HOPELESS_GROUPS = 32
_MANY_CUT = 0.25
_LOW_ENTROPY, _ENTROPY_FALL = 0.15, 4
_SOLVED_SHARE = 0.9

log = logging.getLogger(__name__)


class EarlyStopping:
    """Only steps since the run last started count towards a stop, so a run that resumes gets a new chance."""

    def __init__(self, config: TrainConfig, env: Environment, history: Sequence[Mapping[str, Any]]) -> None:
        """`history` is the run's own list, which grows."""
        self._config, self._history = config, history
        self._bounds = env.min_reward, env.max_reward
        self._errors: deque[tuple[int, int]] = deque(maxlen=_ERROR_WINDOW)
        self._idle = self._skipped = self._unranked = 0
        self._warned: set[str] = set()

    def check(self, groups: Sequence[RolloutGroup]) -> None:
        """Raise if the step that has just been saved, on these groups, should be the last."""
        metrics, stall = self._history[-1], diagnose_stall(self._history, self._bounds)
        errors = (trajectory.error for group in groups for trajectory in group.trajectories if trajectory.error)
        self._check_errors(metrics, next(errors, None))
        self._check_judge(sum((group.judge_report for group in groups), JudgeReport()))
        self._skipped = self._skipped + 1 if metrics.get("not_finite") else 0
        if self._skipped >= _IN_A_ROW:
            raise EnvhubError(
                f"The gradient was not finite in {_IN_A_ROW} steps in a row, and none of them was applied. Lower the "
                "learning rate, or use dtype float32."
            )
        self._idle = 0 if "grad_norm" in metrics and metrics["trained_groups"] else self._idle + 1
        if self._idle >= self._config.patience:
            cause = "No episode fitted in memory." if metrics.get("too_long") else stall or ""
            idle = counted(self._idle, "step")
            raise EnvhubError(f"Nothing has been learned in {idle}, which is `patience`. {cause}".strip())
        if stall:
            self._warn_once("stall", stall)

    def is_hopeless(self) -> bool:
        """Tell whether the run should end, as none of many groups has had a signal. A given `patience` overrules."""
        history = self._history
        if "patience" in self._config.model_fields_set or any(metrics["trained_groups"] for metrics in history):
            return False
        return len(history) >= _STALL_STEPS and sum(metrics["groups"] for metrics in history) >= _HOPELESS_GROUPS

    def _check_errors(self, metrics: Mapping[str, Any], error: str | None) -> None:
        self._errors.append((metrics["errors"], metrics["episodes"]))
        failed, played = map(sum, zip(*self._errors, strict=True))
        if error and len(self._errors) == _ERROR_WINDOW and failed > self._config.max_error_rate * played:
            raise EnvhubError(
                f"{failed} of the last {played} episodes failed, which is over max_error_rate = "
                f"{self._config.max_error_rate:g}. The latest: {error}"
            )

    def _check_judge(self, report: JudgeReport) -> None:
        self._unranked = self._unranked + 1 if 0 < report.groups == report.dropped else 0
        if self._unranked >= _IN_A_ROW:
            raise EnvhubError(f"The judge ranked no group in {_IN_A_ROW} steps. {report.problem}")
        if report.dropped:
            first = f"The first: {report.problem}"
            self._warn_once("judge", f"A group that the judge fails to rank is dropped and counted. {first}")

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", text)


def diagnose_run(
    config: TrainConfig, env: Environment, history: Sequence[Mapping[str, Any]], imitated: bool
) -> str | None:
    """Say why a finished run's steps of RL stalled, and if none had a signal, what would help."""
    stall = diagnose_stall(history, (env.min_reward, env.max_reward))
    if not history or any(metrics["trained_groups"] for metrics in history):
        return stall
    if imitated:
        stall = "After the warm start, every group had equal rewards, so RL has added nothing."
    elif not stall and not any("grad_norm" in metrics for metrics in history):
        stall = "Every group had equal rewards, so the adapter has not changed."
    advice = [stall] if stall else []
    cut, episodes = (sum(step.get(name, 0) for step in history) for name in ("replies_at_token_limit", "episodes"))
    if cut > _MANY_CUT * episodes:
        replies = f"{counted(cut, 'reply', 'replies')} in {counted(episodes, 'episode')}"
        advice.append(f"max_tokens = {config.max_tokens} cut {replies} short. Raise --max-tokens, or ask for less.")
    if not imitated and history[-1]["reward"] < env.max_reward:
        advice.append(
            "-o warm_start=true has the model imitate the expert first."
            if "expert" in env.players and not config.server
            else "`envhub sft --teacher MODEL` or `--data FILE` can teach it the task first."
        )
    return " ".join(advice) or None


def diagnose_stall(history: Sequence[Mapping[str, Any]], bounds: tuple[float, float]) -> str | None:
    """Say why the latest steps had nothing to learn from. None if they had."""
    idle: list[Mapping[str, Any]] = []
    for metrics in reversed(history):
        if metrics["trained_groups"] or (
            len(idle) >= _STALL_STEPS and sum(step["groups"] for step in idle) >= _STALL_GROUPS
        ):
            break
        idle.append(metrics)
    groups = sum(metrics["groups"] for metrics in idle)
    if len(idle) < _STALL_STEPS or groups < _STALL_GROUPS:
        return None
    entropy = sum(metrics["entropy"] for metrics in idle) / len(idle)
    fact = f"each of the last {groups} groups had equal rewards, so nothing is being learned"
    (least, most), reward = bounds, sum(metrics["reward"] for metrics in idle) / len(idle)
    if least + _SOLVED_SHARE * (most - least) <= reward <= most:
        return (
            f"The training tasks are nearly all solved, with a reward of {reward:.2f}: {fact}. To go further, use "
            "new or harder tasks."
        )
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
