"""Playing the same episodes with several models, and scoring them."""

import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from envhub.errors import InputError, did_you_mean
from envhub.evaluation import results
from envhub.evaluation.contestants import Contestant, ModelLike, contestant
from envhub.evaluation.fingerprint import describe_exam
from envhub.evaluation.leaderboard import Comparison, compare
from envhub.evaluation.policies import CONCURRENCY, open_policy
from envhub.evaluation.prices import cost, given_price
from envhub.evaluation.progress import episode_counter
from envhub.evaluation.records import MAX_EPISODES, Claim, Exam, Result, digest
from envhub.evaluation.scoring import Outcome, score
from envhub.evaluation.settings import EvalSettings
from envhub.hub.loading import Environment, EnvSource, environment
from envhub.rollout.plans import held_out_episodes
from envhub.rollout.policy import Policy
from envhub.rollout.runner import stream_episodes
from envhub.sdk.recording import Recording
from envhub.store.database import Store
from envhub.store.episodes import Played
from envhub.store.locks import claim as claim_lock
from envhub.validation import validate
from envhub.version import __version__

_FAILURES_IN_A_ROW = 32
_FREE_EPISODES_PER_COMMIT = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    results: list[Result]
    """One for each environment and model, in the order given."""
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
        loaded = [environment(source, chosen.env) for source in sources]
        fields = [_distinct([contestant(model, env, chosen, store) for model in named]) for env in loaded]
        exams = [describe_exam(env, chosen.split, chosen.n, chosen.seed) for env in loaded]
        _check(chosen, exams, fields[0])
        tables = [
            [_Sitting(store, env, exam, who, chosen, progress).result() for who in field]
            for env, exam, field in zip(loaded, exams, fields, strict=True)
        ]
        scored = [result for table in tables for result in table]
        if all(result.scores.complete for result in scored):
            results.settle(store, scored)
    pairs = (compare(first, second) for table in tables for first, second in combinations(table, 2))
    return Evaluation(scored, [pair for pair in pairs if pair])


def _distinct(field: list[Contestant]) -> list[Contestant]:
    """One model may be named in two ways, such as run:NAME and run:NAME@STEP."""
    return [who for place, who in enumerate(field) if who not in field[:place]]


def _check(settings: EvalSettings, exams: list[Exam], field: list[Contestant]) -> None:
    if max(exam.tasks for exam in exams) * settings.rollouts > MAX_EPISODES:
        raise InputError(f"A result holds at most {MAX_EPISODES:,} episodes. Ask for fewer tasks or rollouts.")
    if unused := settings.prices.keys() - {given_price(who.player, settings.prices) for who in field}:
        hint = did_you_mean(min(unused), (who.player.name for who in field))
        raise InputError(f"There is a price for {min(unused)!r}, which is not one of the models.{hint}")


@dataclass
class _Sitting:
    """One model takes one test."""

    store: Store
    env: Environment
    exam: Exam
    who: Contestant
    settings: EvalSettings
    progress: bool

    def result(self) -> Result:
        player, settings = self.who.player, self.settings
        # A function's name says too little of what it does, so its episodes are never resumed.
        nonce = secrets.token_hex(8) if self.who.function else None
        key = digest([self.exam.fingerprint, player.model_dump(mode="json"), settings.rollouts, nonce])[:32]
        identity = {"id": secrets.token_hex(6), "created": time.time(), "envhub": __version__}
        identity["path"] = self.env.reference if self.env.reference != self.env.name else None
        new = Claim(**identity, exam=self.exam, player=player, rollouts=settings.rollouts)  # type: ignore[arg-type]
        with claim_lock(f"eval+{key}", f"Another process is evaluating {player.name} on this test. Let it finish."):
            claim = results.begin(self.store, new, key, settings.fresh)
            refused = results.refused_before(self.store, claim.id)
            results.drop_failures(self.store, claim.id)
            outcomes = {(one.group, one.rollout): Outcome.of(one) for one in results.episodes_of(self.store, claim.id)}
            if outcomes:
                log.warning("Resuming %s on %s: %d episodes are done.", player.name, self.env.name, len(outcomes))
            if len(outcomes) < self.exam.tasks * claim.rollouts:
                try:
                    with open_policy(self.who, claim.id, settings, refused) as policy:
                        self._play(claim, policy, outcomes)
                except KeyboardInterrupt as interrupt:
                    interrupt.add_note("What was played is saved. The same command resumes it.")
                    raise
            scores, task_rewards = score(claim, list(outcomes.values()))
            extras = cost(player, list(outcomes.values()), settings.prices) | {
                "refused_parameters": tuple(sorted(refused))
            }
            result = Result(**dict(claim), scores=scores.model_copy(update=extras), task_rewards=task_rewards)
            results.finish(self.store, result)
            return result

    def _play(self, claim: Claim, policy: Policy, outcomes: dict[tuple[int, int], Outcome]) -> None:
        exam, kind = self.exam, claim.player.kind
        plan = held_out_episodes(self.env.tasks, exam.split, exam.tasks, exam.seed, claim.rollouts)
        places = [place for index in range(len(plan)) if (place := divmod(index, claim.rollouts)) not in outcomes]
        recording = Recording(declared=exam.judges)
        todo = [replace(plan[group * claim.rollouts + rollout], recording=recording) for group, rollout in places]
        concurrency = self.settings.concurrency or CONCURRENCY["endpoint" if exam.judges else kind]
        per_commit = _FREE_EPISODES_PER_COMMIT if kind == "scripted" and exam.replay == "exact" else 1
        unsaved: list[Played] = []
        first_error, in_a_row = None, 0
        with (
            episode_counter(f"{claim.player.name} on {exam.env}", len(outcomes), len(plan), self.progress) as advance,
            closing(stream_episodes(self.env.make, policy, todo, concurrency)) as stream,
        ):
            for index, trajectory in stream:
                unsaved.append(Played(trajectory, *places[index]))
                outcomes[places[index]] = Outcome.of(unsaved[-1])
                if len(unsaved) >= per_commit:
                    results.add(self.store, claim.id, unsaved)
                    unsaved = []
                advance()
                first_error, in_a_row = first_error or trajectory.error, in_a_row + 1 if trajectory.error else 0
                if in_a_row >= _FAILURES_IN_A_ROW:
                    log.warning("Giving up on %s: %d episodes in a row failed.", claim.player.name, in_a_row)
                    break
        results.add(self.store, claim.id, unsaved)
        if first_error:
            log.warning("Episodes of %s failed, and are counted apart. The first: %s", claim.player.name, first_error)
