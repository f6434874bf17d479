"""Replaying a run's stored replies in its environment as it is now, to see what an edited reward would have paid."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from envhub.diff.moves import Move, moves
from envhub.diff.pairs import Pair, all_replies
from envhub.errors import EnvhubError, InputError
from envhub.evaluation.verify import replay
from envhub.hub.loading import Environment, environment
from envhub.rollout.scale import Scale
from envhub.sdk.env import unwrap
from envhub.sdk.trajectory import Trajectory, rewards_differ
from envhub.statistics import Estimate
from envhub.store.browse import question, steps_with_episodes
from envhub.store.database import Store
from envhub.store.episodes import EpisodeRecord, Phase, read_episodes
from envhub.store.runs import RunInfo, RunLog
from envhub.store.upgrade import is_same_observation


@dataclass(frozen=True)
class Batch:
    """The scored episodes of one check, or of one step of training."""

    phase: Phase
    step: int
    records: list[EpisodeRecord]
    opening_turns: int | None = None
    """The run cut these episodes short after so many turns."""


@dataclass(frozen=True)
class RescoredBatch:
    phase: Phase
    step: int
    episodes: int
    """Those that replayed."""
    stored: float
    rescored: float
    changed: int


@dataclass(frozen=True)
class RescoredEpisode:
    phase: Phase
    step: int
    task: str
    question: str
    reply: str
    stored: float
    rescored: float
    explanation: str
    """The new one."""


@dataclass(frozen=True)
class Groups:
    """What the groups of training would have taught."""

    total: int
    with_signal: int
    with_signal_now: int
    reversed: int
    """Those in which some rollout now beats one that it lost to."""


@dataclass(frozen=True)
class Rescoring:
    run: str
    batches: list[RescoredBatch]
    stored_gain: Estimate | None
    """From the first check to the last."""
    rescored_gain: Estimate | None
    groups: Groups
    moves: list[Move]
    """The reward parts and the metrics that changed. `before` is as stored."""
    changed: list[RescoredEpisode]
    """The largest change comes first."""
    diverged: int
    """Episodes that now show the model something else, so that it might have replied otherwise."""
    failed: int
    first_failure: str | None


def environments_now(run: RunInfo, source: str | None, settings: Mapping[str, Any]) -> dict[str, Environment]:
    """Load what a run trained on, with the settings that it was given, by the prefix of each one's tasks."""
    references = run.config.get("references") or []
    given = {
        key: value for key, value in run.config.get("env", {}).items() if key in run.config.get("env_keys_given", ())
    }
    if len(references) > 1:
        names = run.env.split("+")
        if source or not all(name in names and isinstance(own, Mapping) for name, own in settings.items()):
            raise InputError(f"{run.name} is a mixture. It takes no --env, and each setting as --set NAME.KEY=VALUE.")
        loaded = {
            f"{name}/": environment(reference, {**given.get(name, {}), **settings.get(name, {})})
            for name, reference in zip(names, references, strict=True)
        }
    elif source or references:
        loaded = {"": environment(source or references[0], {**given, **settings})}
    else:
        raise InputError(f"{run.name} does not say where {run.env} is. Name its file or folder with --env.")
    for env in loaded.values():
        with closing(env.make()) as sample:
            if unwrap(sample).replay == "none":
                raise InputError(
                    f"{env.name} declares replay `none`: playing its episodes again would call live services."
                )
    return loaded


def stored_batches(store: Store, run: str, steps: int) -> list[Batch]:
    """Read the first and the latest check, and at most so many evenly spaced steps of training."""
    log = RunLog(store, run)
    checks = list(log.held_out())
    openings = {("train", step): metrics.get("opening_turns") for step, metrics in log.steps().items()}
    trained = steps_with_episodes(store, run, "train")
    count = min(steps, len(trained))
    spaced = [trained[round((len(trained) - 1) * (1 - place / max(count - 1, 1)))] for place in range(count)]
    wanted: dict[Phase, list[int]] = {"held-out": sorted({*checks[:1], *checks[-1:]}), "train": sorted(spaced)}
    batches = []
    for phase, own in wanted.items():
        for step in own:
            records = [record for record in read_episodes(store, run, phase, step) if record.trajectory.error is None]
            if records:
                batches.append(Batch(phase, step, records, openings.get((phase, step))))
    if not batches:
        raise InputError(f"The run {run!r} has no scored episode in the store.")
    return batches


def rescore(
    run: RunInfo, envs: Mapping[str, Environment], batches: Sequence[Batch], advance: Callable[[], None]
) -> Rescoring:
    """Replay every episode. No model is called, and nothing is stored."""
    replayed: list[tuple[Batch, list[Pair]]] = []
    failures: list[str] = []
    for batch in batches:
        pairs = []
        for record in batch.records:
            again = _replay(envs, record.trajectory, batch.opening_turns)
            if again.error is None:
                pairs.append(Pair(record.group, record.trajectory, again))
            else:
                failures.append(again.error)
            advance()
        if pairs:
            replayed.append((batch, pairs))
    if not replayed:
        raise EnvhubError(f"No stored episode replays in {run.env} as it is now. The first: {failures[0]}")

    every = [pair for _, pairs in replayed for pair in pairs]
    scale = run.scale([pair.before for pair in every])
    checks = [pairs for batch, pairs in replayed if batch.phase == "held-out"]
    stored_gain = rescored_gain = None
    if len(checks) == 2:
        stored_gain = scale.gain(*([pair.before for pair in pairs] for pairs in checks))
        rescored_gain = _scale_now(scale, envs).gain(*([pair.after for pair in pairs] for pairs in checks))
    changed = [_described(batch, pair) for batch, pairs in replayed for pair in pairs if pair.change]
    return Rescoring(
        run=run.name,
        batches=[_summed_up(batch, pairs, scale) for batch, pairs in replayed],
        stored_gain=stored_gain,
        rescored_gain=rescored_gain,
        groups=_groups([pairs for batch, pairs in replayed if batch.phase == "train" and batch.step]),
        moves=[move for move in moves(every) if move.name.startswith(("reward ", "metric "))],
        changed=sorted(changed, key=lambda episode: -abs(episode.rescored - episode.stored)),
        diverged=sum(map(_has_diverged, every)),
        failed=len(failures),
        first_failure=failures[0] if failures else None,
    )


def _replay(envs: Mapping[str, Environment], episode: Trajectory, max_turns: int | None) -> Trajectory:
    prefix = next(prefix for prefix in envs if episode.task.startswith(prefix))
    again = replay(envs[prefix], replace(episode, task=episode.task.removeprefix(prefix)), max_turns)
    return replace(again, task=episode.task)


def _scale_now(stored: Scale, envs: Mapping[str, Environment]) -> Scale:
    """Keep the parts' shares, and take the ranges that an edit may have changed."""
    parts = []
    for part in stored.parts:
        env = next(env for prefix, env in envs.items() if part.prefix.startswith(prefix))
        parts.append(replace(part, min_reward=env.min_reward, max_reward=env.max_reward))
    return Scale(tuple(parts))


def _summed_up(batch: Batch, pairs: Sequence[Pair], scale: Scale) -> RescoredBatch:
    stored = scale.mean([pair.before for pair in pairs])
    rescored = scale.mean([pair.after for pair in pairs])
    return RescoredBatch(batch.phase, batch.step, len(pairs), stored, rescored, sum(pair.change != 0 for pair in pairs))


def _described(batch: Batch, pair: Pair) -> RescoredEpisode:
    now = pair.after
    why = now.explanation.text if now.explanation else ""
    return RescoredEpisode(
        batch.phase, batch.step, now.task, question(now), all_replies(now), pair.before.reward, now.reward, why
    )


def _groups(steps: Sequence[Sequence[Pair]]) -> Groups:
    groups: dict[tuple[int, int], list[Pair]] = defaultdict(list)
    for step, pairs in enumerate(steps):
        for pair in pairs:
            groups[step, pair.group].append(pair)
    return Groups(
        total=len(groups),
        with_signal=sum(rewards_differ([pair.before.reward for pair in group]) for group in groups.values()),
        with_signal_now=sum(rewards_differ([pair.after.reward for pair in group]) for group in groups.values()),
        reversed=sum(any(_swap_places(*two) for two in combinations(group, 2)) for group in groups.values()),
    )


def _swap_places(first: Pair, second: Pair) -> bool:
    stored = [first.before.reward, second.before.reward]
    now = [first.after.reward, second.after.reward]
    return rewards_differ(stored) and rewards_differ(now) and (stored[0] > stored[1]) != (now[0] > now[1])


def _has_diverged(pair: Pair) -> bool:
    turns = zip(pair.before.calls, pair.after.calls, strict=False)
    # A mixture adds its limit on a reply to what the environment shows.
    seen = (
        (then.observation, now.observation.model_copy(update={"max_tokens": then.observation.max_tokens}))
        for then, now in turns
    )
    return len(pair.before.calls) != len(pair.after.calls) or not all(is_same_observation(*both) for both in seen)
