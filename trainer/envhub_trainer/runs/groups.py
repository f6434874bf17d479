"""From one step's rollouts to what is trained on, and the figures that describe them."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from envhub.errors import describe
from envhub.hub.loading import Environment
from envhub.rollout.runner import EnvFactory
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import Env, unwrap
from envhub.sdk.trajectory import Trajectory
from envhub.store.episodes import Played
from envhub_trainer.learning.advantages import group_advantages
from envhub_trainer.runs.mixture import summary_of


def score(make_env: EnvFactory, group: int, trajectories: Sequence[Trajectory], scale: bool) -> list[Played]:
    """Give a group's rollouts their advantages. Errors get none, and nor does a group of equal rewards."""
    sound = {index: one for index, one in enumerate(trajectories) if one.error is None and one.calls}
    advantages = None
    if len(sound) > 1:
        try:
            advantages = group_advantages(_group_scores(make_env, list(sound.values())), scale)
        except Exception as error:  # It is the author's code, like the rest of the environment.
            for trajectory in sound.values():
                trajectory.error = f"score_group failed. {describe(error)}"
    by_rollout = dict(zip(sound, advantages, strict=True)) if advantages else {}
    return [Played(one, group, index, by_rollout.get(index)) for index, one in enumerate(trajectories)]


def _group_scores(make_env: EnvFactory, trajectories: list[Trajectory]) -> list[float]:
    with make_env() as wrapped:
        if not isinstance(wrapped.unwrapped, Env) or type(wrapped.unwrapped).score_group is not Env.score_group:
            # The hook may read self.task, and a mixture only now knows which environment it is.
            wrapped.reset(seed=trajectories[0].seed, options={"task": trajectories[0].task})
        env = unwrap(wrapped)
        scores = [float(value) for value in resolve(env.score_group(trajectories))]
    if len(scores) != len(trajectories) or not all(map(math.isfinite, scores)):
        raise ValueError(f"It must give {len(trajectories)} finite scores, and gave {scores}.")
    return scores


def rollout_metrics(env: Environment, played: Sequence[Played]) -> dict[str, Any]:
    sound = [one for one in played if one.trajectory.error is None]
    calls = [call for one in sound for call in one.trajectory.calls]
    logprobs = [value for call in calls if call.tokens for value in call.tokens.logprobs]
    distinct = {(one.group, *(call.tokens and call.tokens.sampled for call in one.trajectory.calls)) for one in sound}
    return asdict(summary_of(env, [one.trajectory for one in played])) | {
        "groups": len({one.group for one in played}),
        "trained_groups": len({one.group for one in played if one.advantage is not None}),
        "distinct_rollouts": len(distinct),
        "sampled_tokens": len(logprobs),
        "replies_at_token_limit": sum(call.hit_token_limit for call in calls),
        # The mean surprise of sampled tokens is an unbiased estimate, and is there even when nothing is trained.
        "entropy": -math.fsum(logprobs) / len(logprobs) if logprobs else 0.0,
    }
