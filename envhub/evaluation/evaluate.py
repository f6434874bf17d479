"""Playing the same episodes with several models: `evaluate` scores and stores them, and `play` only yields them."""

import logging
import secrets
import time
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, TypeAlias

from envhub.errors import InputError, did_you_mean
from envhub.evaluation import results
from envhub.evaluation.as_trained import environment_as_trained, runs_among
from envhub.evaluation.fingerprint import clusters_of, describe_exam, plan_of, scored_episodes, split_stamp
from envhub.evaluation.leaderboard import Comparison, compare
from envhub.evaluation.learned import learned_by_folder, learned_tasks
from envhub.evaluation.players import CONCURRENCY, ModelLike, ResolvedPlayer, open_policy, resolve_player
from envhub.evaluation.records import MAX_EPISODES, SCORING, Exam, Player, Result, ResultHeader
from envhub.evaluation.scoring import EpisodeStats, cost, given_price, is_timed, score
from envhub.evaluation.settings import EvalSettings
from envhub.hashing import digest
from envhub.hub.loading import Environment, EnvSource
from envhub.progress import episode_counter
from envhub.rollout.plans import beside_neighbours, episodes_of_tasks
from envhub.rollout.policy import Policy
from envhub.rollout.pool import stream_episodes
from envhub.sdk.recording import Recording
from envhub.sdk.tasks import ListedTasks, Split
from envhub.sdk.trajectory import Trajectory
from envhub.store.database import Store
from envhub.store.episodes import EpisodeRecord
from envhub.store.locks import claim as claim_lock
from envhub.terminal import counted
from envhub.validation import validate
from envhub.version import __version__

Place: TypeAlias = tuple[int, int]
"""An episode's task, by its number, and its rollout."""

_FAILURES_IN_A_ROW = 32
_EPISODES_SIDE_BY_SIDE = 16
_FAILURES_SIDE_BY_SIDE = 8 * _EPISODES_SIDE_BY_SIDE
"""Adjacent tasks also fail together, so it takes more failures to show an outage."""
_FREE_EPISODES_PER_COMMIT = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    results: list[Result]
    """One for each environment, model and system prompt, in the order given."""
    comparisons: list[Comparison]
    """One for each pair of models on each environment."""


def evaluate(
    envs: EnvSource | Sequence[EnvSource],
    /,
    models: ModelLike | Sequence[ModelLike],
    *,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Score models on the same tasks and seeds, and store the results. Calling it again resumes an interrupted one.

    Args:
        envs: One or several of: a name, a path, an `envhub.Env` class, a function that makes an instance.
        models: One or several of what `--model` takes, or functions from an observation to a message.
        progress: Whether to show progress on stderr.
        **settings: As in docs/evaluation.md, such as `n`, `rollouts`, `base_url` and `env`.
    """
    chosen = validate(EvalSettings, settings, "Evaluation settings")
    sources = [envs] if isinstance(envs, str) or not isinstance(envs, Sequence) else list(dict.fromkeys(envs))
    named = [models] if isinstance(models, str | Path) or callable(models) else list(dict.fromkeys(models))
    if not sources or not named:
        raise InputError("Name at least one environment and one model.")
    with Store() as store:
        # Every name is checked before anything is paid for.
        runs = runs_among(store, named)
        loaded = [environment_as_trained(source, chosen.env, runs) for source in sources]
        scripted = {name for env in loaded for name in env.players}
        players_by_env = [
            _distinct([resolve_player(model, env, chosen, store, scripted) for model in named], chosen.system)
            for env in loaded
        ]
        exams = []
        for env, players in zip(loaded, players_by_env, strict=True):
            trained = _trained_tasks(store, env, chosen.split, players)
            exams.append(describe_exam(env, chosen.split, chosen.n, chosen.seed, chosen.env_timeout, trained))
        _check(chosen, exams, players_by_env[0])
        tables = [
            [_ModelEvaluation(store, env, exam, resolved, chosen, progress).result() for resolved in players]
            for env, exam, players in zip(loaded, exams, players_by_env, strict=True)
        ]
        scored = [result for table in tables for result in table]
        if all(result.scores.complete for result in scored):
            results.end_resuming(store, scored)
    pairs = (compare(first, second) for table in tables for first, second in combinations(table, 2))
    return Evaluation(scored, [pair for pair in pairs if pair])


def _distinct(models: list[ResolvedPlayer], prompts: Sequence[str | None]) -> list[ResolvedPlayer]:
    """List each model with each prompt, once. A model may be named in two ways, such as run:NAME and run:NAME@STEP."""
    players = [model.with_prompt(prompt) for model in models for prompt in prompts]
    return [resolved for place, resolved in enumerate(players) if resolved not in players[:place]]


def _trained_tasks(store: Store, env: Environment, split: Split, players: list[ResolvedPlayer]) -> set[str]:
    """Return the ids of the held-out tasks that any of the players trained on, and say how many they are."""
    by_model = {
        resolved.player.name: learned_tasks(env, split, learned_by_folder(store, resolved.folder))
        for resolved in players
        if resolved.folder and split != "train"
    }
    trained = {task for tasks in by_model.values() for task in tasks}
    if not trained:
        return trained
    models = " and ".join(model for model, tasks in by_model.items() if tasks)
    size = env.tasks.count(split) or 0
    if not any(env.tasks.at(split, index).id not in trained for index in range(size)):
        raise InputError(
            f"{models} trained on every {split} task of {env.name}, so none is held out. Evaluate on new tasks, or "
            "give --split train for a score that makes no such claim."
        )
    found = counted(len(trained), f"{split} task")
    log.warning("%s trained on %s of %s. Every model is scored without those.", models, found, env.name)
    return trained


def _check(settings: EvalSettings, exams: list[Exam], players: list[ResolvedPlayer]) -> None:
    if max(exam.tasks for exam in exams) * settings.rollouts > MAX_EPISODES:
        raise InputError(f"A result holds at most {MAX_EPISODES:,} episodes. Ask for fewer tasks or rollouts.")
    endpoints = {resolved.player.endpoint for resolved in players if resolved.player.endpoint}
    if settings.api_key_env and not settings.base_url and len(endpoints) > 1:
        raise InputError(
            f"The models are at {len(endpoints)} endpoints, and the key in {settings.api_key_env} may go to only one. "
            "Give that one as --base-url, or evaluate each in a command of its own."
        )
    if unused := settings.prices.keys() - {given_price(resolved.player, settings.prices) for resolved in players}:
        hint = did_you_mean(min(unused), (resolved.player.name for resolved in players))
        raise InputError(f"There is a price for {min(unused)!r}, which is not one of the models.{hint}")


def _warn_of_cut_replies(model: str, episodes: Collection[EpisodeStats]) -> None:
    if cut := sum(episode.hit_token_limit for episode in episodes if episode.error is None):
        share = f"{cut:,} of {counted(len(episodes), 'episode')}"
        log.warning("The token limit cut a reply of %s in %s. --max-tokens raises it.", model, share)


def _warn_of_full_contexts(player: Player, episodes: Collection[EpisodeStats]) -> None:
    full = sum(episode.truncated == "context" and episode.turns > 0 for episode in episodes if episode.error is None)
    if full and not player.sampling.get("shorten"):
        share = f"{full:,} of {counted(len(episodes), 'episode')}"
        log.warning("%s ran out of context in %s. --shorten makes room by shortening tool results.", player.name, share)


@dataclass
class _ModelEvaluation:
    """One model on one environment's test."""

    store: Store
    env: Environment
    exam: Exam
    resolved: ResolvedPlayer
    settings: EvalSettings
    progress: bool

    def result(self) -> Result:
        player, settings = self.resolved.player, self.settings
        # A function's name says too little of what it does, so its episodes are never resumed.
        nonce = secrets.token_hex(8) if self.resolved.function else None
        key = digest([self.exam.fingerprint, player.model_dump(mode="json"), settings.rollouts, nonce])[:32]
        identity: dict[str, Any] = {"id": secrets.token_hex(6), "created": time.time(), "envhub": __version__}
        identity["path"] = self.env.reference if self.env.reference != self.env.name else None
        identity |= {"scoring": SCORING, "clusters": clusters_of(self.env, self.exam)}
        identity["split_stamp"] = split_stamp(self.env, self.exam.split)
        is_timed_alone = not self.resolved.function or "timed" in settings.model_fields_set
        timed = min(settings.timed, self.exam.tasks) if is_timed_alone else 0
        new = ResultHeader(**identity, exam=self.exam, player=player, rollouts=settings.rollouts, timed=timed)
        with claim_lock(f"eval+{key}", f"Another process is evaluating {player.name} on this test. Let it finish."):
            header = results.begin(self.store, new, key, settings.fresh)
            earlier = results.earlier_scores(self.store, header.id)
            refused = set(earlier.refused_parameters if earlier else ())  # This attempt may not meet them again.
            speed = earlier.model_dump(include={"throughput", "concurrency"}) if earlier else {}
            results.drop_failures(self.store, header.id)
            episode_stats = {
                (record.group, record.rollout): EpisodeStats.of(record)
                for record in results.episodes_of(self.store, header.id)
            }
            if episode_stats:
                done = counted(len(episode_stats), "episode is", "episodes are")
                log.warning("Resuming %s on %s: %s done.", player.name, self.env.name, done)
            if len(episode_stats) < self.exam.tasks * header.rollouts:
                try:
                    with open_policy(self.resolved, header.id, settings, refused) as policy:
                        measured = self._play(header, policy, episode_stats)
                except KeyboardInterrupt as interrupt:
                    interrupt.add_note("What was played is saved. The same command resumes it.")
                    raise
                if header is new:  # What is left of a resumed one may be too little, or have its replies saved.
                    speed = measured
            scores, task_rewards = score(header, list(episode_stats.values()))
            _warn_of_cut_replies(player.name, episode_stats.values())
            _warn_of_full_contexts(player, episode_stats.values())
            extras = cost(player, list(episode_stats.values()), settings.prices) | speed
            extras["refused_parameters"] = tuple(sorted(refused))
            result = Result(**dict(header), scores=scores.model_copy(update=extras), task_rewards=task_rewards)
            results.finish(self.store, result)
            return result

    def _play(self, header: ResultHeader, policy: Policy, episode_stats: dict[Place, EpisodeStats]) -> dict[str, Any]:
        """Play and store the episodes that are missing. Return the fields of Scores that give the throughput."""
        exam, player = self.exam, header.player
        planned = exam.tasks * header.rollouts
        missing = [place for index in range(planned) if (place := divmod(index, header.rollouts)) not in episode_stats]
        concurrency = self.settings.concurrency or CONCURRENCY["endpoint" if exam.judges else player.kind]
        most_failures = _FAILURES_IN_A_ROW
        if len(missing) > concurrency and (ranks := self._ranks_beside_neighbours(header)):
            missing.sort(key=lambda place: ranks[place[0]])
            most_failures = _FAILURES_SIDE_BY_SIDE
        per_commit = _FREE_EPISODES_PER_COMMIT if player.kind == "scripted" and exam.replay == "exact" else 1
        unsaved: list[EpisodeRecord] = []
        speed: dict[str, Any] = {}
        first_error, in_a_row = None, 0
        with (
            episode_counter(f"{player.title} on {exam.env}", len(episode_stats), planned, self.progress) as advance,
            closing(self._stream(header, policy, missing, concurrency, speed)) as stream,
        ):
            for record in stream:
                unsaved.append(record)
                episode_stats[record.group, record.rollout] = EpisodeStats.of(record)
                if len(unsaved) >= per_commit:
                    results.add(self.store, header.id, unsaved)
                    unsaved = []
                advance()
                error = record.trajectory.error
                first_error, in_a_row = first_error or error, in_a_row + 1 if error else 0
                if in_a_row >= most_failures:
                    log.warning("Giving up on %s: %d episodes in a row failed.", player.name, in_a_row)
                    break
        results.add(self.store, header.id, unsaved)
        if first_error:
            log.warning("Episodes of %s failed, and are counted apart. The first: %s", player.name, first_error)
        return speed

    def _ranks_beside_neighbours(self, header: ResultHeader) -> dict[int, int] | None:
        """Return when each of the plan's tasks plays. None keeps the plan's order, which shows an outage soonest."""
        is_all_local = header.player.kind == "local" and not self.exam.judges
        neighbours = _EPISODES_SIDE_BY_SIDE // header.rollouts
        if not is_all_local or neighbours < 2 or not isinstance(self.env.tasks, ListedTasks):
            return None
        ids = [episode.task for episode in plan_of(self.env, self.exam)]
        return {index: rank for rank, index in enumerate(beside_neighbours(self.env.tasks, ids, neighbours))}

    def _stream(
        self, header: ResultHeader, policy: Policy, places: list[Place], concurrency: int, speed: dict[str, Any]
    ) -> Generator[EpisodeRecord, None, None]:
        """Play the timed episodes one by one, and then the others together, whose throughput goes into `speed`."""
        exam, recording = self.exam, Recording(declared=self.exam.judges)
        plan = plan_of(self.env, exam, header.rollouts)

        def played(part: list[Place], at_once: int) -> Generator[EpisodeRecord, None, None]:
            todo = (replace(plan[group * header.rollouts + rollout], recording=recording) for group, rollout in part)
            with closing(stream_episodes(self.env.make, policy, todo, at_once, self.settings.env_timeout)) as stream:
                for index, trajectory in stream:
                    yield EpisodeRecord(trajectory, *part[index])

        yield from played([place for place in places if is_timed(header, *place)], 1)
        others = [place for place in places if not is_timed(header, *place)]
        started, sound = time.perf_counter(), 0
        with closing(played(others, concurrency)) as stream:
            for record in stream:
                sound += record.trajectory.error is None
                yield record
        if sound:
            speed.update(throughput=sound / (time.perf_counter() - started), concurrency=min(concurrency, len(others)))


def play(
    env: EnvSource, /, model: ModelLike, tasks: Sequence[str] | None = None, **settings: Any
) -> Generator[Trajectory, None, None]:
    """Yield each episode as it ends. A failed one has an `error`. Closing the generator stops the rest.

    Args:
        env: A registered name, an `envhub.Env` class, or a function that makes an instance.
        model: What `--model` takes, or a function from an observation to a message.
        tasks: Tasks' ids. By default, those that `split` and `n` pick.
        **settings: As for `evaluate`.
    """
    chosen = validate(EvalSettings, settings, "Settings")
    if len(chosen.system) > 1:
        raise InputError("play takes one system prompt. To compare several, use evaluate.")
    with Store() as store:
        loaded = environment_as_trained(env, chosen.env, runs_among(store, [model]))
        resolved = resolve_player(model, loaded, chosen, store).with_prompt(chosen.system[0])
        trained = _trained_tasks(store, loaded, chosen.split, [resolved]) if tasks is None else set()
    if tasks is None:
        plan = scored_episodes(loaded, chosen.split, chosen.n, chosen.seed, chosen.rollouts, trained)
    else:
        plan = episodes_of_tasks([loaded.tasks.get(task).id for task in tasks], chosen.seed, chosen.rollouts)
    concurrency = chosen.concurrency or CONCURRENCY[resolved.player.kind]
    with (
        open_policy(resolved, None, chosen, set()) as policy,
        closing(stream_episodes(loaded.make, policy, plan, concurrency, chosen.env_timeout)) as stream,
    ):
        for _, trajectory in stream:
            yield trajectory
