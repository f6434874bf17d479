"""What supervised training learns from: a chat file, or a teacher's best episodes."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from envhub.data.chats import read_chats
from envhub.errors import ContextOverflow, EnvhubError, InputError
from envhub.evaluation.players import CONCURRENCY, ResolvedPlayer, open_policy, resolve_player
from envhub.evaluation.settings import EvalSettings
from envhub.hashing import digest
from envhub.hub.loading import Environment
from envhub.llm.config import EndpointConfig
from envhub.rollout.plans import held_out_episodes
from envhub.rollout.pool import stream_episodes
from envhub.sdk.messages import Observation
from envhub.sdk.trajectory import Call, Tokens, Trajectory
from envhub.store.episodes import EpisodeRecord
from envhub.store.runs import find_run
from envhub.terminal import counted
from envhub_trainer.config import SftConfig
from envhub_trainer.learning.datum import NOT_SAMPLED, Datum
from envhub_trainer.run.run import Run
from envhub_trainer.tokens.grammars.imitation import written_in_grammar
from envhub_trainer.tokens.renderer import Renderer

_FAILURES_IN_A_ROW = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demonstration:
    where: str
    calls: Sequence[Call]


@dataclass(frozen=True)
class DataSource:
    collect: Callable[[], list[Demonstration]]
    facts: dict[str, Any]
    """To store with the run."""
    requests: Sequence[Observation] = ()
    """The first of each of a file's conversations."""


def find_data_source(run: Run[SftConfig]) -> DataSource:
    """Check the source now. It is collected once the model has loaded, so no teacher is paid for a run that fails."""
    config, asked = run.config, {"asked": {"steps": run.config.steps}, "steps": run.settings.earlier.get("steps", 0)}
    if config.data:
        demonstrations = _from_file(config.data, config.encoding)
        requests = [chat.calls[0].observation for chat in demonstrations if chat.calls]
        return DataSource(lambda: demonstrations, asked | _file_facts(run, config.data, demonstrations), requests)
    assert run.env
    run.env.tasks.at("train", 0)
    if config.teacher is None and "expert" not in run.env.players:
        raise InputError(f"{run.env.name} has no expert. Give a model with --teacher, or a chat file with --data.")
    collect = from_teacher(run, config)
    return DataSource(lambda: collect(bool(run.history)), asked)


def from_teacher(run: Run[Any], config: SftConfig) -> Callable[[bool], list[Demonstration]]:
    """Find the teacher. Returns a function that has it play, and is told whether training on its episodes has begun."""
    assert run.env
    settings = EvalSettings(rollouts=config.rollouts, **config.model_dump(include=set(EndpointConfig.model_fields)))
    teacher = resolve_player(config.teacher or "expert", run.env, settings, run.store)
    return partial(_best_episodes, run, config, run.env, teacher, settings)


def _from_file(file: Path, encoding: str | None) -> list[Demonstration]:
    demonstrations = [Demonstration(chat.where, chat.calls()) for chat in read_chats(file, encoding)]
    if not any(demonstration.calls for demonstration in demonstrations):
        raise InputError(f"{file} holds no assistant's reply to learn from.")
    return demonstrations


def _file_facts(run: Run[SftConfig], file: Path, demonstrations: Sequence[Demonstration]) -> dict[str, Any]:
    """Return what a run stores of its file. Refuse to resume on other data, unless only its reading was corrected."""
    earlier = run.settings.earlier
    stamp = digest([[repr((call.observation, call.reply)) for call in chat.calls] for chat in demonstrations])[:16]
    with file.open("rb") as data:
        file_hash = hashlib.file_digest(data, "sha256").hexdigest()[:16]
    think_tags = earlier.get("think_tags", not earlier)
    if earlier.get("data_stamp", stamp) != stamp:
        # Format 1 of the store kept no hash of the file, so there only its date can tell.
        is_older = "file_hash" not in earlier and file.stat().st_mtime < find_run(run.store, run.name).created
        if not is_older and earlier.get("file_hash") != file_hash:
            raise InputError(f"{file} has changed since the run {run.name!r} began. Start a new run.")
        log.warning("This envhub reads %s differently than the run began with. It goes on with the new reading.", file)
        think_tags = True
    return {"data_stamp": stamp, "file_hash": file_hash, "think_tags": think_tags}


def _best_episodes(
    run: Run[Any], config: SftConfig, env: Environment, teacher: ResolvedPlayer, settings: EvalSettings, has_begun: bool
) -> list[Demonstration]:
    """Return each task's best episode, if it is good enough."""
    if not has_begun:  # After that, the data stays as it was.
        _play_missing(run, config, env, teacher, settings)
    elif not run.log.teacher_episodes():
        run.warn("The teacher's episodes were lost with the store, so it plays again. A model's replies may differ.")
        _play_missing(run, config, env, teacher, settings)
    best: dict[int, Trajectory] = {}
    for record in sorted(run.log.teacher_episodes(), key=lambda record: (record.group, record.rollout)):
        if record.group not in best or record.trajectory.reward > best[record.group].reward:
            best[record.group] = record.trajectory
    middle, least = (env.min_reward + env.max_reward) / 2, config.min_reward
    kept = [
        episode
        for episode in best.values()
        if episode.calls and (episode.reward > middle if least is None else episode.reward >= least)
    ]
    bar = f"over {middle:g}" if least is None else f"of {least:g} or more"
    if not kept:
        top = max(episode.reward for episode in best.values())
        cure = "another --teacher, more --rollouts or a lower --min-reward"
        raise InputError(
            f"No episode of {teacher.player.name} has a reward {bar}: the best has {top:g}. Start a new run with "
            f"{cure if config is run.config else '-o warm_start=false'}."
        )
    run.progress.say(f"{teacher.player.name} earned a reward {bar} on {len(kept):,} of {counted(len(best), 'task')}")
    return [Demonstration(f"Task {episode.task}", episode.calls) for episode in kept]


def _play_missing(
    run: Run[Any], config: SftConfig, env: Environment, teacher: ResolvedPlayer, settings: EvalSettings
) -> None:
    """Have the teacher play. Episodes are stored as they end, so a resumed run does not buy them again."""
    name = teacher.player.name
    plan = held_out_episodes(env.tasks, "train", config.tasks, config.seed, config.rollouts)
    done = {record.group * config.rollouts + record.rollout for record in run.log.teacher_episodes()}
    if not (todo := [index for index in range(len(plan)) if index not in done]):
        return
    errors, in_a_row = [], 0
    with (
        open_policy(teacher, None, settings, set()) as policy,
        run.progress.activity(f"{name} is playing", len(todo)) as advance,
        closing(
            stream_episodes(
                env.make, policy, [plan[i] for i in todo], CONCURRENCY[teacher.player.kind], config.env_timeout
            )
        ) as stream,
    ):
        for index, trajectory in stream:
            advance()
            in_a_row = in_a_row + 1 if trajectory.error else 0
            if trajectory.error is None:
                run.log.add_teacher_episodes([EpisodeRecord(trajectory, *divmod(todo[index], config.rollouts))])
                continue
            errors.append(trajectory.error)
            if in_a_row >= min(_FAILURES_IN_A_ROW, len(plan)):
                raise EnvhubError(
                    f"{counted(in_a_row, 'episode')} of {name} in a row failed. The last: {trajectory.error}"
                )
    if errors:
        log.warning("Left out %s of %s that failed. The first: %s", counted(len(errors), "episode"), name, errors[0])


def tokenize(
    demonstrations: Sequence[Demonstration],
    renderer: Renderer,
    context: int,
    max_tokens: int | None,
    think_tags: bool = False,
    constrain: bool = False,
) -> tuple[list[list[Datum]], list[str]]:
    """Return each usable demonstration's rows, and warnings about the rest. Nothing is trained on in part."""
    usable, longest = [], 0
    write = partial(written_in_grammar, renderer) if constrain else renderer.written
    left_out: Counter[str] = Counter()
    first: dict[str, str] = {}
    for demonstration in demonstrations:
        calls: list[Call] = []
        try:
            if not demonstration.calls:
                raise InputError("It has no complete reply to learn from.")
            for call in demonstration.calls:
                tokens = write(call.observation, call.reply, calls, think_tags, context)
                if len(tokens.prompt) + len(tokens.sampled) > context:
                    raise ContextOverflow
                calls.append(replace(call, tokens=tokens))
        except (InputError, ContextOverflow) as error:
            why = (
                str(error) if isinstance(error, InputError) else f"It is longer than the context of {context:,} tokens."
            )
            left_out[why] += 1
            first.setdefault(why, demonstration.where)
            continue
        written = [call.tokens for call in calls if call.tokens]
        longest = max(longest, *(len(tokens.sampled) for tokens in written))
        usable.append(supervised_rows(written))
    warnings = [
        f"Left out {counted(count, 'conversation')}. The first: {first[why]}. {why}" for why, count in left_out.items()
    ]
    if not usable:
        raise InputError(f"Nothing is left to train on. {warnings[0]}")
    if max_tokens and longest > max_tokens:
        warnings.append(f"Replies have up to {longest:,} tokens, and scoring cuts them at max_tokens = {max_tokens}.")
    return usable, warnings


def supervised_rows(calls: Sequence[Tokens]) -> list[Datum]:
    """Make one row for a conversation, and another wherever its history was rewritten. Every reply's token weighs 1."""
    rows: list[list[Tokens]] = []
    so_far: tuple[int, ...] = ()
    for call in calls:
        if not rows or call.prompt[: len(so_far)] != so_far:
            rows.append([])
        rows[-1].append(replace(call, version=NOT_SAMPLED))
        so_far = call.prompt + call.sampled
    return [Datum.of(row, 1.0) for row in rows]
