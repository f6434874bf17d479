"""The GRPO loop, and `train`, which runs it. All that can be checked is, before torch loads."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from envhub.errors import InputError
from envhub.parts.ranking import JudgeReport
from envhub_trainer.backends.backend import Backend
from envhub_trainer.config import OptimizerConfig, TrainConfig
from envhub_trainer.hardware.launch import processes, require_one_process
from envhub_trainer.mixture import Sources
from envhub_trainer.rl.credit import find_credit
from envhub_trainer.rl.duration import estimate_seconds
from envhub_trainer.rl.early_stopping import EarlyStopping, diagnose_run
from envhub_trainer.rl.entropy_floor import EntropyFloor
from envhub_trainer.rl.groups import episode_records
from envhub_trainer.rl.rollouts import RolloutBuffer
from envhub_trainer.rl.teachers.choosing import find_teacher
from envhub_trainer.rl.teachers.teacher import Teacher
from envhub_trainer.rl.warm_start import WarmStart
from envhub_trainer.run.result import TrainResult
from envhub_trainer.run.run import Run, open_run
from envhub_trainer.run.settings import ConfigSource, given_settings, unused_settings

if TYPE_CHECKING:
    from envhub_trainer.learning.distributed import ProcessGroup

_HALVED_AFTER = 150
"""Natural steps. The decay does not depend on the run's length, so a run can be extended."""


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
    given = given_settings(TrainConfig, config, settings)
    if processes() == 1:
        return _train(env, given, progress)

    from envhub_trainer.backends.local import follow_leader
    from envhub_trainer.learning.distributed import join_process_group

    with join_process_group() as group:
        result: TrainResult = (
            follow_leader(group, given.get("loss")) if group.rank else _train(env, given, progress, group)
        )
        group.send("end", result)
        return result


def _train(env: Sources, given: dict[str, Any], progress: bool, group: "ProcessGroup | None" = None) -> TrainResult:
    with open_run(TrainConfig, env, given, progress) as run:
        assert run.env
        run.env.tasks.at("train", 0)
        if run.config.server:
            require_one_process("Training on a server")
        warm_start, teacher = WarmStart(run, given), find_teacher(run)
        with run.start(teacher.facts, group) as backend, teacher.start():
            run.announce(run.config.steps, f"{run.config.groups} x {run.config.group_size} episodes")
            for warning in unused_settings(run.config, given, run.position.step):
                run.warn(warning)
            if progress:
                run.progress.estimate(estimate_seconds(run, warm_start.batches if warm_start.is_due() else ()))
            warm_start.restore_reference()
            run.evaluate_if_due()
            while run.position.step < run.steps:
                if warm_start.is_due():
                    warm_start.take_step()
                    continue
                with closing(RolloutBuffer(run, run.env, teacher)) as rollouts:
                    grpo_loop(run, backend, rollouts, teacher, until=warm_start.is_due)
            return _result(run)


def grpo_loop(
    run: Run[TrainConfig], backend: Backend, rollouts: RolloutBuffer, teacher: Teacher, until: Callable[[], bool]
) -> None:
    assert run.env
    credit = find_credit(run.config)
    entropy_floor = EntropyFloor(run.config, run.rl_history, explores=teacher.weight < 1)
    early_stopping = EarlyStopping(run.config, run.env, run.rl_history)
    for step in run.remaining_steps():
        groups = rollouts.take(step)  # Draw tasks, play them, score them.
        data = [datum for group in groups if group.rollouts for datum in credit(group.rollouts)]
        data = teacher.teach(groups, data)
        episodes = episode_records(groups, data)
        data, loss = entropy_floor.apply(groups, data)
        with run.learning():
            backend.set_optimizer(_optimizer_at(step, run))
            metrics = backend.forward_backward(data, loss) | backend.optim_step()
            metrics = rollouts.metrics(episodes) | teacher.metrics | entropy_floor.metrics | metrics
            run.commit(rollouts.position(step), metrics, episodes)
            backend.publish(step, keep=run.best_step)
        early_stopping.check(groups)
        if early_stopping.is_hopeless() and not until():
            run.steps = step
        run.evaluate_if_due()
        if step == run.steps or until():
            return


def _optimizer_at(step: int, run: Run[TrainConfig]) -> OptimizerConfig:
    """Schedule the optimizer: AdamW up to `natural_after`, and then natural steps that shrink, if they are on."""
    if not run.config.natural_step or step <= run.config.natural_after:
        return run.config.part(OptimizerConfig, natural_step=0.0)
    taken = sum("natural_step" in metrics for metrics in run.history)
    return run.config.part(OptimizerConfig, natural_step=run.config.natural_step / (1 + taken / _HALVED_AFTER))


def _result(run: Run[TrainConfig]) -> TrainResult:
    assert run.env
    history, stall = run.history, diagnose_run(run.config, run.env, run.rl_history, bool(run.warm_start_step))
    reports = [JudgeReport(**metrics["judge"]) for metrics in history if "judge" in metrics]
    return TrainResult(
        **vars(run.finish()),
        before=run.held_out_score(0),
        after=run.held_out_score(run.steps),
        logprob_gap=max((metrics["logprob_gap"] for metrics in history if "logprob_gap" in metrics), default=None),
        judge=sum(reports, JudgeReport()) if reports else None,
        warnings=[*run.warnings, *([stall] if stall else [])],
        best_step=run.best_step,
        warm_start=run.held_out_score(run.warm_start_step) if run.warm_start_step else None,
        had_signal=not history or bool(run.warm_start_step) or any(metrics["trained_groups"] for metrics in history),
    )
