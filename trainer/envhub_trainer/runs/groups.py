"""From one step's rollouts to what is trained on, and the figures that describe them."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from envhub.errors import EnvhubError, Refused, describe
from envhub.hub.loading import Environment
from envhub.ranking import JudgeReport
from envhub.rollout.runner import EnvFactory
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import Env, unwrap
from envhub.sdk.trajectory import Trajectory
from envhub.store.episodes import Played
from envhub_trainer.learning.advantages import group_advantages
from envhub_trainer.runs.config import TrainConfig
from envhub_trainer.runs.mixture import summary_of

_STEPS_WITHOUT_VERDICT = 3

log = logging.getLogger(__name__)


class Scoring:
    """Gives rollouts their advantages. Errors get none, and nor does a group of equal scores."""

    def __init__(self, env: Environment, config: TrainConfig) -> None:
        self._env, self._config = env, config
        self._steps_without_verdict = 0
        self._told_of_drops = False

    def score(self, trajectories: Sequence[Trajectory]) -> tuple[list[Played], dict[str, Any]]:
        """The step's episodes, and the judge's figures if there is one."""
        size = self._config.group_size
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        with ThreadPoolExecutor(min(len(groups), 16)) as pool:
            scored = list(pool.map(self._score_group, range(len(groups)), groups))
        played = [one for group, _ in scored for one in group]
        if self._config.judge is None:
            return played, {}
        report = sum((report for _, report in scored), JudgeReport())
        self._watch(report)
        return played, {"judge": asdict(report) | {"problem": None}}

    def _score_group(self, group: int, trajectories: Sequence[Trajectory]) -> tuple[list[Played], JudgeReport]:
        sound = {index: one for index, one in enumerate(trajectories) if one.error is None and one.calls}
        scores, report = None, JudgeReport()
        try:
            scores, span = _group_scores(self._env.make, list(sound.values())) if len(sound) > 1 else (None, 1.0)
        except Refused:
            raise
        except Exception as error:  # It is the author's code, like the rest of the environment.
            for trajectory in sound.values():
                trajectory.error = f"score_group failed. {describe(error)}"
        if scores and (judge := self._config.judge):
            scores, report = judge.blend(
                list(sound.values()), [one / span for one in scores], self._config.judge_weight
            )
        advantages = scores and group_advantages(scores, self._config.scales_advantages)
        by_rollout = dict(zip(sound, advantages, strict=True)) if advantages else {}
        return [Played(one, group, index, by_rollout.get(index)) for index, one in enumerate(trajectories)], report

    def _watch(self, report: JudgeReport) -> None:
        self._steps_without_verdict = self._steps_without_verdict + 1 if 0 < report.groups == report.dropped else 0
        if self._steps_without_verdict >= _STEPS_WITHOUT_VERDICT:
            raise EnvhubError(f"The judge ranked no group in {_STEPS_WITHOUT_VERDICT} steps. {report.problem}")
        if report.dropped and not self._told_of_drops:
            self._told_of_drops = True
            log.warning("A group that the judge fails to rank is dropped and counted. The first: %s", report.problem)


def judge_report(history: Sequence[Mapping[str, Any]]) -> JudgeReport | None:
    reports = [JudgeReport(**metrics["judge"]) for metrics in history if "judge" in metrics]
    return sum(reports, JudgeReport()) if reports else None


def _group_scores(make_env: EnvFactory, trajectories: list[Trajectory]) -> tuple[list[float], float]:
    """The environment's own scores, and the width of its range."""
    with make_env() as wrapped:
        if not isinstance(wrapped.unwrapped, Env) or type(wrapped.unwrapped).score_group is not Env.score_group:
            # The hook may read self.task, and a mixture only now knows which environment it is.
            wrapped.reset(seed=trajectories[0].seed, options={"task": trajectories[0].task})
        env = unwrap(wrapped)
        scores = [float(value) for value in resolve(env.score_group(trajectories))]
    if len(scores) != len(trajectories) or not all(map(math.isfinite, scores)):
        raise ValueError(f"It must give {len(trajectories)} finite scores, and gave {scores}.")
    span = env.max_reward - env.min_reward
    return scores, span if 0 < span < math.inf else 1.0


def rollout_metrics(env: Environment, played: Sequence[Played]) -> dict[str, Any]:
    sound = [one for one in played if one.trajectory.error is None]
    calls = [call for one in sound for call in one.trajectory.calls]
    logprobs = [value for call in calls if call.tokens for value in call.tokens.logprobs]
    distinct = {
        (one.group, *(call.tokens.sampled if call.tokens else call.reply.text for call in one.trajectory.calls))
        for one in sound
    }
    return asdict(summary_of(env, [one.trajectory for one in played])) | {
        "groups": len({one.group for one in played}),
        "trained_groups": len({one.group for one in played if one.advantage is not None}),
        "distinct_rollouts": len(distinct),
        "sampled_tokens": len(logprobs),
        "replies_at_token_limit": sum(call.hit_token_limit for call in calls),
        # The mean surprise of sampled tokens is an unbiased estimate, and is there even when nothing is trained.
        "entropy": -math.fsum(logprobs) / len(logprobs) if logprobs else 0.0,
    }
