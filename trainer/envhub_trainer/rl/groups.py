"""A group: one task's episodes, their scores, and the figures and records that a step keeps of them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any

from envhub.errors import Refused, describe
from envhub.hub.loading import Environment
from envhub.parts.ranking import JudgeReport
from envhub.rollout.runner import EnvFactory
from envhub.rollout.workers import Workers, timed
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import Env, unwrap
from envhub.sdk.trajectory import Tokens, Trajectory, rewards_differ
from envhub.store.episodes import EpisodeRecord
from envhub_trainer.config import RolloutConfig
from envhub_trainer.learning.datum import Datum, EpisodeKey, TurnTokens, episode_of
from envhub_trainer.mixture import summary_of
from envhub_trainer.rl.credit import Rollout


@dataclass(frozen=True)
class RolloutGroup:
    number: int
    """It tells the group from the others of its run."""
    trajectories: Sequence[Trajectory]
    """All that were played, those that failed too."""
    scores: dict[int, float]
    """By an episode's place among those. It is empty if there are not two to compare."""
    passed: bool
    """Whether every episode did."""
    judge_report: JudgeReport

    @property
    def has_signal(self) -> bool:
        return rewards_differ(list(self.scores.values()))

    @property
    def rollouts(self) -> list[Rollout]:
        """The episodes that have a score."""
        return [Rollout(self.turns(place), score, self.trajectories[place]) for place, score in self.scores.items()]

    def turns(self, place: int) -> list[TurnTokens]:
        """Return the tokens of an episode's turns, each marked with where it was played."""
        return [call.tokens for call in self.trajectories[place].calls if isinstance(call.tokens, TurnTokens)]


def trainable_episodes(groups: Sequence[RolloutGroup]) -> list[list[TurnTokens]]:
    """List the turns of each episode that did not fail, whether or not it has a score."""
    return [
        group.turns(place)
        for group in groups
        for place, trajectory in enumerate(group.trajectories)
        if trajectory.is_trainable
    ]


def tokens_of(trajectory: Trajectory) -> list[Tokens]:
    return [call.tokens for call in trajectory.calls if call.tokens]


def score_group(
    number: int,
    trajectories: Sequence[Trajectory],
    env: Environment,
    config: RolloutConfig,
    workers: Workers,
    is_opening: bool,
) -> RolloutGroup:
    """Score one task's episodes. `workers` hold the environment's own scoring to a time limit."""
    _mark_turns(number, trajectories)
    places = [place for place, trajectory in enumerate(trajectories) if trajectory.is_trainable]
    if is_opening:  # A cut may earn less than any ending, and the model must not learn to give up before it.
        places = [place for place in places if trajectories[place].truncated == "turns"] or places
    sound = [trajectories[place] for place in places]
    unscored = RolloutGroup(number, trajectories, {}, passed=False, judge_report=JudgeReport())
    if len(sound) < 2:
        return unscored
    try:
        own_scores, span, passed = workers.submit(partial(_environment_scores, env.make, sound)).result()
    except Refused:
        raise
    except Exception as error:  # It is the author's code, like the rest of the environment.
        for trajectory in sound:
            trajectory.error = f"score_group failed. {describe(error)}"
        return unscored
    scores: list[float] | None = own_scores
    report = JudgeReport()
    if config.judge:
        scores, report = config.judge.blend(sound, [score / span for score in own_scores], config.judge_weight)
    return RolloutGroup(number, trajectories, dict(zip(places, scores or (), strict=False)), passed, report)


def _mark_turns(group: int, trajectories: Sequence[Trajectory]) -> None:
    for place, trajectory in enumerate(trajectories):
        for turn, call in enumerate(trajectory.calls):
            if call.tokens:
                call.tokens = TurnTokens.of(call.tokens, (group, place), turn, call.completion_id)


def _environment_scores(make_env: EnvFactory, trajectories: list[Trajectory]) -> tuple[list[float], float, bool]:
    """Return the environment's own scores, the width of its range, and whether every episode passed."""
    with timed(), make_env() as wrapped:
        if not isinstance(wrapped.unwrapped, Env) or type(wrapped.unwrapped).score_group is not Env.score_group:
            # The hook may read self.task, and a mixture only now knows which environment it is.
            wrapped.reset(seed=trajectories[0].seed, options={"task": trajectories[0].task})
        env = unwrap(wrapped)
        scores = [float(value) for value in resolve(env.score_group(trajectories))]
    if len(scores) != len(trajectories) or not all(map(math.isfinite, scores)):
        raise ValueError(f"It must give {len(trajectories)} finite scores, and gave {scores}.")
    if min(episode.reward for episode in trajectories) < env.min_reward:
        # An episode that is cut short gets `min_reward`. That is set too high here, and stalling must not pay.
        lowest = min(scores)
        scores = [lowest if episode.truncated else score for episode, score in zip(trajectories, scores, strict=True)]
    span = env.max_reward - env.min_reward
    metric = env.success_metric
    passed = (
        episode.metrics.get(metric, 0) >= 1 if metric else episode.reward >= env.max_reward for episode in trajectories
    )
    return scores, span if 0 < span < math.inf else 1.0, all(passed)


def episode_records(groups: Sequence[RolloutGroup], data: Sequence[Datum]) -> list[EpisodeRecord]:
    """List a step's episodes for the store, each with the mean advantage that its tokens have in `data`."""
    advantages: dict[EpisodeKey | None, list[float]] = defaultdict(list)
    for datum in data:
        advantages[episode_of(datum.calls[0])] += datum.advantages
    of_turns = _advantages_of_turns(data)
    records = []
    for index, group in enumerate(groups):
        is_rescored = any(score != group.trajectories[place].reward for place, score in group.scores.items())
        for place, trajectory in enumerate(group.trajectories):
            advantage = _mean(advantages[group.number, place])
            score = group.scores.get(place) if is_rescored else None
            turns = tuple(_mean(of_turns[(group.number, place), turn]) for turn in range(len(trajectory.calls)))
            by_turn = turns if advantage is not None and len(turns) > 1 else ()
            records.append(EpisodeRecord(trajectory, index, place, advantage, score, by_turn))
    return records


def _advantages_of_turns(data: Sequence[Datum]) -> dict[tuple[EpisodeKey, int], list[float]]:
    """Gather the advantages of each turn's tokens, by its episode and its number."""
    advantages: dict[tuple[EpisodeKey, int], list[float]] = defaultdict(list)
    for datum in data:
        remaining = iter(datum.advantages)
        for call in datum.calls:
            own = list(islice(remaining, len(call.sampled)))
            if isinstance(call, TurnTokens):
                advantages[call.episode, call.turn] += own
    return advantages


def _mean(values: Sequence[float]) -> float | None:
    """Return the mean, which is exact if the values are equal. None if there are none."""
    if not values:
        return None
    return values[0] if min(values) == max(values) else statistics.fmean(values)


def rollout_metrics(env: Environment, records: Sequence[EpisodeRecord]) -> dict[str, Any]:
    sound = [record for record in records if record.trajectory.error is None]
    calls = [call for record in sound for call in record.trajectory.calls]
    logprobs = [value for call in calls if call.tokens for value in call.tokens.logprobs]
    distinct = {(record.group, *(call.sampled for call in tokens_of(record.trajectory))) for record in sound}
    summary = asdict(summary_of(env, [record.trajectory for record in records]))
    del summary["ci95"]  # It takes episodes for independent, and a group's are not.
    return summary | {
        "groups": len({record.group for record in records}),
        "trained_groups": len({record.group for record in records if record.advantage is not None}),
        "distinct_rollouts": len(distinct),
        "sampled_tokens": len(logprobs),
        "replies_at_token_limit": sum(call.hit_token_limit for call in calls),
        # The mean surprise of sampled tokens is an unbiased estimate, and is there even when nothing is trained.
        "entropy": -math.fsum(logprobs) / len(logprobs) if logprobs else 0.0,
    }
