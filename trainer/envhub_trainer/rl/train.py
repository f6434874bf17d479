"""`train`: a run's phases, and what each is given."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from envhub.errors import InputError
from envhub.parts.ranking import JudgeReport
from envhub_trainer.backends.backend import Backend
from envhub_trainer.config import LossConfig, TrainConfig
from envhub_trainer.hardware.launch import processes, require_one_process
from envhub_trainer.mixture import Sources
from envhub_trainer.rl.advice import Advisor, has_explained_stall
from envhub_trainer.rl.buffer import RolloutBuffer
from envhub_trainer.rl.credit import find_credit
from envhub_trainer.rl.exploration import Exploration
from envhub_trainer.rl.loop import RlPhase, reinforce
from envhub_trainer.rl.stopping import Stopping, diagnose_run
from envhub_trainer.rl.teachers.choosing import find_teacher
from envhub_trainer.rl.warm_start import WarmStart, is_warm_start_due, require_same_imitation, warm_start_mode
from envhub_trainer.run.held_out import HeldOut
from envhub_trainer.run.result import RunResult, TrainResult
from envhub_trainer.run.run import open_run
from envhub_trainer.run.settings import ConfigSource, Given, given_settings
from envhub_trainer.run.state import RunState
from envhub_trainer.supervised.teaching import TeacherEpisodes

if TYPE_CHECKING:
    from envhub_trainer.learning.distributed import ProcessGroup


def train(env: Sources, /, config: ConfigSource = None, *, progress: bool = True, **settings: Any) -> TrainResult:
    """Train a LoRA on an environment with GRPO, and score it on held-out tasks before and after.

    Args:
        env: A registered name, an `envhub.Env` class, or a function that returns a new, perhaps wrapped, instance.
            A list of them trains one adapter on all.
        config: A `TrainConfig`, a mapping, or the path of a TOML file.
        progress: Whether to show progress on stderr.
        **settings: Fields of `TrainConfig`, which override `config`.
    """
    if env is None:
        raise InputError("Name the environment to train on.")
    given = given_settings(config, settings)
    if processes() == 1:
        return _train(env, given, progress)

    from envhub_trainer.backends.local import follow_leader
    from envhub_trainer.learning.distributed import join_process_group

    with join_process_group() as group:
        if group.rank:
            result: TrainResult = follow_leader(group, given.values.get("loss"))
        else:
            result = _train(env, given, progress, group)
        group.send("end", result)
        return result


def _train(source: Sources, given: Given, show_progress: bool, group: "ProcessGroup | None" = None) -> TrainResult:
    with ExitStack() as stack:
        run = stack.enter_context(open_run(TrainConfig, source, given, show_progress))
        config = run.settings.config
        env, pool = run.environment()
        state = run.state
        progress = run.progress

        # All that can be refused is, before the weights load.
        env.tasks.at("train", 0)
        _require_usable(config, given.values, state.step)
        mode = warm_start_mode(config, env, given.values, progress)
        require_same_imitation(config, run.settings.earlier, state)
        teacher = find_teacher(config, env, run.store)
        tasks = run.plan_checks()
        if not tasks.plan:
            raise InputError(f"This model learns or has learned from every {config.split} task, so none is held out.")

        local = None if config.server else stack.enter_context(run.load(processes=group))
        backend: Backend
        if local:
            backend = local
        else:
            from envhub_trainer.backends.remote import connect_backend  # Its client takes half a second to import.

            name = run.settings.earlier.get("server_model")
            backend = stack.enter_context(connect_backend(config, name, run.checkpoints, progress.say))
        records, held_out = stack.enter_context(run.start(backend, tasks, teacher.facts))
        if local:
            stack.enter_context(teacher.start(local, progress))
        run.announce(records, config.steps, f"{config.groups} x {config.group_size} episodes")
        for warning in unused_settings(config, given.values, state.step):
            progress.warn(warning)

        def is_due() -> bool:
            return is_warm_start_due(mode, state, env)

        def rl(gives_way: Callable[[], bool] = is_due, opening_turns: int | None = None) -> None:
            signal = state.tally(opening_turns)
            # A run that follows a teacher alone has no need to explore, and the bonus would only fight the teacher.
            floor = config.entropy_floor if teacher.weight < 1 else 0.0
            exploration = Exploration(config.part(LossConfig), floor, state.bonus)
            stopping = Stopping(config, env, signal, progress)
            phase = RlPhase(
                config,
                env,
                find_credit(config),
                teacher,
                exploration,
                stopping,
                Advisor(config, env, signal, progress),
                state,
                run.schedule,
                run.learned,
                records,
                gives_way,
            )
            with closing(RolloutBuffer(config, env, pool, backend, teacher, state, progress, opening_turns)) as buffer:
                reinforce(phase, buffer, backend, records, held_out)

        def openings() -> None:
            tally = state.openings

            def is_over() -> bool:
                return tally.steps >= config.opening_steps or tally.has_stalled

            rl(lambda: is_due() or is_over(), config.opening_turns)
            if config.opening_steps:
                run.schedule.forget_steps()
            if tally.has_stalled and not state.signal.steps:
                progress.notice_once("openings", "The openings' rewards do not differ, so whole episodes begin.")

        phases: list[Callable[[], None]] = [openings, rl]
        if local and (mode or state.warm_start_step):
            expert = TeacherEpisodes(
                config.imitation(), env, run.store, run.log, run.learned, run.schedule, progress, "-o warm_start=false"
            )
            warm_start = WarmStart(config, expert, local, state, run.schedule, progress, records, held_out, is_due)
            warm_start.restore_reference()
            # RL takes no step before the warm start if that is due at once, and all if it never is.
            phases = [*phases, warm_start.imitate, *phases]

        held_out.check(state.step)
        for phase in phases:
            phase()
        finished = run.finish(backend, records, held_out)
        stall = None
        if not has_explained_stall(progress, env, state.signal):
            stall = diagnose_run(config, env, state.signal, imitated=bool(state.warm_start_step))
        return _result(
            finished, state, held_out, run.log.steps().values(), [*progress.warnings, *filter(None, [stall])]
        )


def _require_usable(config: TrainConfig, given: Collection[str], step: int) -> None:
    if config.server:
        require_one_process("Training on a server")
    if step > config.steps:
        raise InputError(f"The run {config.run!r} is already at step {step}. Ask for more with --steps.")
    if "judge_weight" in given and config.judge is None:
        raise InputError("judge_weight needs a judge. Give one with --judge.")


def unused_settings(config: TrainConfig, given: Collection[str], steps_done: int) -> list[str]:
    """Warn of AdamW's settings that the user gave, if natural steps will take their place."""
    if not config.natural_step or config.steps <= max(config.natural_after, steps_done):
        return []
    if steps_done >= config.natural_after:
        effect = "has no effect, as every step from here on is a natural one"
    elif "natural_after" not in given:
        effect = f"has no effect after step {config.natural_after} (natural_after), where natural steps begin"
    else:
        return []
    cure = f"Their size is natural_step = {config.natural_step:g}. To keep to AdamW, give -o natural_step=0."
    return [f"{name} {effect}. {cure}" for name in ("learning_rate", "max_grad_norm") if name in given]


def _result(
    finished: RunResult, state: RunState, held_out: HeldOut, steps: Collection[dict[str, Any]], warnings: list[str]
) -> TrainResult:
    reports = [JudgeReport(**metrics["judge"]) for metrics in steps if "judge" in metrics]
    has_trained_groups = bool(state.openings.trained_groups or state.signal.trained_groups)
    return TrainResult(
        **vars(finished),
        before=held_out.score_of(0),
        after=held_out.score_of(state.step),
        logprob_gap=max((metrics["logprob_gap"] for metrics in steps if "logprob_gap" in metrics), default=None),
        judge=sum(reports, JudgeReport()) if reports else None,
        warnings=warnings,
        best_step=held_out.best_step if held_out.has_improved() else None,
        rl_gain=held_out.gain(state.step, since=state.warm_start_step) if state.warm_start_step else None,
        warm_start=held_out.score_of(state.warm_start_step) if state.warm_start_step else None,
        had_signal=not state.step or bool(state.warm_start_step) or has_trained_groups,
    )
