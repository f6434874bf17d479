"""The supervised loop, and `sft`, which runs it. All that can be checked is, before torch loads."""

import random
from collections.abc import Sequence
from typing import Any

from envhub.errors import EnvhubError, InputError
from envhub.hashing import derive_seed
from envhub.hub.loading import EnvSource
from envhub.terminal import counted
from envhub_trainer.backends.backend import Backend
from envhub_trainer.backends.checkpoints import Position
from envhub_trainer.config import LossConfig, MuonConfig, OptimizerConfig, SftConfig
from envhub_trainer.hardware.launch import require_one_process
from envhub_trainer.learning.datum import Datum, NotFinite
from envhub_trainer.run.result import SftResult
from envhub_trainer.run.run import Run, open_run
from envhub_trainer.run.settings import ConfigSource, given_settings
from envhub_trainer.supervised.data import find_data_source, tokenize


def sft(
    env: EnvSource | None = None, /, config: ConfigSource = None, *, progress: bool = True, **settings: Any
) -> SftResult:
    """Teach a LoRA to give an expert's, a stronger model's or a chat file's replies.

    Args:
        env: As for `train`. With `data` it only scores the model, and may be left out.
        config: An `SftConfig`, a mapping, or the path of a TOML file.
        progress: Whether to show progress on stderr.
        **settings: Fields of `SftConfig`, which override `config`.
    """
    require_one_process("sft")
    given = given_settings(SftConfig, config, settings)
    if env is None and not given.get("data") and not given.get("resume"):
        raise InputError("Name an environment, or give a chat file with --data.")
    with open_run(SftConfig, env, given, progress) as run:
        source = find_data_source(run)
        with run.start(source.facts, requests=source.requests) as backend:
            max_tokens, think_tags = run.config.max_tokens if run.env else None, source.facts.get("think_tags", False)
            renderer = run.local_backend.renderer
            conversations, warnings = tokenize(
                source.collect(), renderer, run.context, max_tokens, think_tags, run.config.constrain
            )
            for warning in warnings:
                run.warn(warning)
            batches = batches_of(conversations, run.config)
            each_step = f"{counted(run.config.batch_size, 'row')}, on {counted(len(conversations), 'conversation')}"
            run.announce(max(len(batches), run.position.step), each_step)
            sft_loop(run, backend, batches)
            return SftResult(
                **vars(run.finish()),
                before=run.held_out_score(0) if run.env else None,
                after=run.held_out_score(run.steps) if run.env else None,
                conversations=len(conversations),
                loss=run.history[-1]["loss"],
                warnings=run.warnings,
            )


def sft_loop(run: Run[SftConfig], backend: Backend, batches: Sequence[Sequence[Datum]]) -> None:
    run.evaluate_if_due()
    for step in run.remaining_steps():
        with run.learning():
            metrics = imitate(backend, batches[step - 1], run.config, step, run.steps)
            run.commit(Position(step), metrics | {"tokens_per_second": metrics["tree_tokens"] / run.step_seconds()})
            backend.publish(step, keep=run.best_step)
        run.evaluate_if_due()


def imitate(backend: Backend, data: Sequence[Datum], config: SftConfig, step: int, steps: int) -> dict[str, float]:
    """Take one of `steps` steps of supervised learning, or raise if it cannot be applied."""
    rate = config.learning_rate * _share_of_rate(step - 1, steps)
    optimizer = MuonConfig if config.optimizer == "muon" else OptimizerConfig
    backend.set_optimizer(optimizer(learning_rate=rate, max_grad_norm=config.max_grad_norm))
    metrics = backend.forward_backward(data, LossConfig(loss="cross_entropy")) | backend.optim_step()
    if metrics.get("not_finite"):
        raise NotFinite
    if "loss" not in metrics:
        raise EnvhubError("No conversation of this batch fits in memory. Lower max_context, to leave them out.")
    return {name: value for name, value in metrics.items() if name != "clip_fraction"}


def batches_of(conversations: Sequence[Sequence[Datum]], config: SftConfig) -> list[Sequence[Datum]]:
    rows = [row for conversation in conversations for row in conversation]
    rows = [rows[index] for index in _order(len(rows), config)]
    return [rows[start : start + config.batch_size] for start in range(0, len(rows), config.batch_size)]


def _order(rows: int, config: SftConfig) -> list[int]:
    """Order the rows, shuffled anew for each epoch. `steps` takes the place of `epochs`."""
    wanted = config.steps * config.batch_size if config.steps else config.epochs * rows
    order: list[int] = []
    while len(order) < wanted:
        draws = random.Random(derive_seed("epoch", config.seed, len(order)))
        order += sorted(range(rows), key=lambda _: draws.random())
    return order[:wanted]


def _share_of_rate(step: int, steps: int) -> float:
    """Schedule the learning rate: up over the first twentieth of the steps, and then down in a line."""
    warmup = steps // 20
    return (step + 1) / (warmup + 1) if step < warmup else (steps - step) / (steps - warmup)
