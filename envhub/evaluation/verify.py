"""Checking a result: that its scores follow from its episodes, and its episodes from their actions."""

import math
from collections.abc import Mapping
from typing import Any

from envhub.errors import ContextOverflow, EnvhubError, InfrastructureError, InputError
from envhub.evaluation import results
from envhub.evaluation.fingerprint import clusters_of, describe_exam, plan_hash, plan_of
from envhub.evaluation.records import Exam, Result
from envhub.evaluation.result_file import ResultFile
from envhub.evaluation.scoring import EpisodeStats, score
from envhub.evaluation.sharing import shared_player
from envhub.hub.catalogue import find_named
from envhub.hub.loading import Environment, EnvSource, environment
from envhub.rollout.policy import Turn
from envhub.rollout.runner import Episode, play
from envhub.sdk.recording import Recording
from envhub.sdk.trajectory import Call, Trajectory
from envhub.store.database import Store
from envhub.store.episodes import EpisodeRecord
from envhub.store.upgrade import is_same_observation
from envhub.terminal import counted

_ON_TRUST = {"cost_per_1000", "price_source", "refused_parameters", "throughput", "concurrency"}
_CHANGES = {
    "version": "It is another version",
    "source": "Its code has changed since, by an edit or an upgrade",
    "settings": "It has other settings",
    "data": "Its tasks have changed since, or an upgrade reads their file more faithfully",
    "judges": "It has other judges",
}


class Mismatch(EnvhubError):
    """The result is not what it claims to be."""


class CannotReplay(EnvhubError):
    """Nothing is known either way."""


def verify(result_file: ResultFile, secrets: Mapping[str, Any], source: EnvSource | None = None) -> Exam:
    """Replay a result, and return its test as it is here, whose code may have changed since.

    It raises Mismatch at the first difference, or CannotReplay if a change of the code could explain that. `secrets`
    are the environment's settings that are never stored.
    """
    exam, source = result_file.header.exam, source or result_file.header.path
    _check_episode_list(result_file)
    if exam.replay == "none" or (exam.version is None and source is None):
        _check_scores(result_file)
        reason = "declares replay `none`" if exam.replay == "none" else "is not a registered environment"
        cure = "" if exam.replay == "none" else " If you have its file, add --env FILE.py."
        raise CannotReplay(
            f"Its scores follow from its episodes, but {exam.env} {reason}, so they cannot be replayed.{cure}"
        )
    # A result may come from a stranger, so the name in it is never taken for a path.
    env = environment(source or find_named(exam.env).name, {**exam.settings, **secrets})
    here = describe_exam(env, exam.split, exam.tasks, exam.seed, without=exam.left_out)
    _check_exam(exam, here)
    if result_file.header.scoring > 1 and result_file.header.clusters != clusters_of(env, here):
        raise Mismatch("Its intervals rest on other clusters than its tasks have.")
    if difference := _first_difference(result_file, env):
        if exam.source != here.source:
            raise _changed("source", exam, here, f" It no longer plays the same. {difference}")
        # The fingerprint leaves out envhub's own code, so the two causes look alike. Neither may keep a rank.
        raise Mismatch(
            f"{difference} Either the result is false, or an upgrade of envhub has changed how this test is played or "
            "graded. To score the model as today's results are scored, evaluate it again with --fresh."
        )
    _check_scores(result_file)
    return here


def _first_difference(result_file: ResultFile, env: Environment) -> str | None:
    exam = result_file.header.exam
    plan = plan_of(env, exam)
    for played in result_file.episodes:
        claimed, planned = played.trajectory, plan[played.group]
        if (claimed.task, claimed.seed) != (planned.task, planned.seed):
            return f"{_name(played)} is not the test's task {planned.task} with seed {planned.seed}."
        if difference := _difference(claimed, replay(env, claimed)):
            return f"{_name(played)}{difference}."
    return None


def replay(env: Environment, claimed: Trajectory, max_turns: int | None = None) -> Trajectory:
    """Play an episode's recorded actions again."""
    episode = Episode(claimed.task, claimed.seed, 0, Recording(replay=claimed.records), max_turns)
    return play(env.make, _Actions(claimed), episode)


def import_result(store: Store, result_file: ResultFile) -> tuple[Result, bool]:
    """Store it if it is consistent in itself, and say whether it is new. No environment's code runs."""
    _check_episode_list(result_file)
    result = Result(
        **dict(result_file.header), scores=result_file.scores, task_rewards=_check_scores(result_file), imported=True
    )
    if not store.query("SELECT 1 FROM results WHERE id = ?", result.id):
        results.add_imported(store, result, result_file.episodes)
        return result, True
    known = results.find_result(store, result.id)
    is_same_player = shared_player(known.player) == shared_player(result.player)
    if not is_same_player or (known.exam, known.scores) != (result.exam, result.scores):
        raise InputError(f"A different result here has the id {result.id}. Delete it first, if this one replaces it.")
    return known, False


def _check_episode_list(result_file: ResultFile) -> None:
    """Every planned episode is there, once."""
    exam, rollouts = result_file.header.exam, result_file.header.rollouts
    if result_file.fingerprint != exam.fingerprint:
        raise Mismatch(f"It claims the fingerprint {result_file.fingerprint}, but its test has {exam.fingerprint}.")
    seen: set[tuple[int, int]] = set()
    tasks: dict[int, tuple[str, int]] = {}
    for record in result_file.episodes:
        task = record.trajectory.task, record.trajectory.seed
        extra = record.group >= exam.tasks or record.rollout >= rollouts or (record.group, record.rollout) in seen
        if extra or tasks.setdefault(record.group, task) != task:
            raise Mismatch(f"{_name(record)} is a repeat, or is not part of the test.")
        seen.add((record.group, record.rollout))
    if len(seen) + result_file.scores.missing != exam.tasks * rollouts:
        gaps = (divmod(index, rollouts) for index in range(len(seen) + 1))
        group, rollout = next(place for place in gaps if place not in seen)
        raise Mismatch(
            f"It has {len(seen)} of its {counted(exam.tasks * rollouts, 'episode')}. "
            "The first that is missing is task number "
            f"{group + 1}, rollout {rollout}."
        )
    if len(tasks) == exam.tasks and plan_hash(tasks[group] for group in sorted(tasks)) != exam.plan:
        raise Mismatch("Its episodes' tasks and seeds are not those of its test.")


def _check_scores(result_file: ResultFile) -> list[float | None]:
    scores, task_rewards = score(result_file.header, [EpisodeStats.of(record) for record in result_file.episodes])
    for name, derived in scores:
        if name not in _ON_TRUST and not _close(claimed := getattr(result_file.scores, name), derived):
            raise Mismatch(f"It claims {name} = {claimed}, but its episodes give {derived}.")
    return task_rewards


def _check_exam(claimed: Exam, here: Exam) -> None:
    """All but the code must be the same. Whether a change of that matters is for the replay to show."""
    for name in _CHANGES:
        if name != "source" and getattr(claimed, name) != getattr(here, name):
            raise _changed(name, claimed, here)
    for name, value in here:
        if name != "source" and getattr(claimed, name) != value:
            if claimed.source != here.source:
                raise _changed("source", claimed, here, f" Its {name} is now {value}.")
            raise Mismatch(f"It claims {name} = {getattr(claimed, name)}, but the environment gives {value}.")


def _changed(name: str, claimed: Exam, here: Exam, detail: str = "") -> CannotReplay:
    return CannotReplay(
        f"The {claimed.env} installed here is not the one that was tested: its {name} is "
        f"{getattr(here, name)}, and the result has {getattr(claimed, name)}. {_CHANGES[name]}.{detail} "
        "That says nothing against the result. To score the model on today's test, evaluate it again."
    )


class _Actions:
    def __init__(self, claimed: Trajectory) -> None:
        self._claimed = claimed

    def __call__(self, turn: Turn) -> Call:
        if len(turn.earlier) < len(self._claimed.calls):
            return Call(turn.observation, self._claimed.calls[len(turn.earlier)].reply)
        if self._claimed.truncated == "context":
            raise ContextOverflow
        raise InfrastructureError("its actions run out before the episode ends")


def _difference(claimed: Trajectory, replayed: Trajectory) -> str | None:
    for turn, (said, found) in enumerate(zip(claimed.calls, replayed.calls, strict=False), 1):
        if not is_same_observation(said.observation, found.observation):
            return f", turn {turn}: the replay shows the model something else"
        last_of_failure = turn == len(replayed.calls) and replayed.error is not None
        if not last_of_failure and not _close([said.reward, said.rewards], [found.reward, found.rewards]):
            claim, truth = (f"{call.reward:g} {call.rewards}" for call in (said, found))
            return f", turn {turn}: it claims a reward of {claim}, and the replay gives {truth}"
    if claimed.error is not None:
        return None if replayed.error else f" is marked as failed, but replays to a reward of {replayed.reward:g}"
    if replayed.error is not None:
        return f" does not replay: {replayed.error}"
    if len(claimed.calls) != len(replayed.calls):
        return f" has {counted(len(claimed.calls), 'action')}, and the replay ends after {len(replayed.calls)}"
    for name in ("reward", "rewards", "metrics", "truncated"):
        if not _close(getattr(claimed, name), getattr(replayed, name)):
            return f" claims {name} = {getattr(claimed, name)}, and the replay gives {getattr(replayed, name)}"
    if not is_same_observation(claimed.final, replayed.final):
        return " ends with other messages than the replay does"
    return None


def _close(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_close(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-9)
    return bool(first == second)


def _name(played: EpisodeRecord) -> str:
    return f"Task {played.trajectory.task}, rollout {played.rollout}"
