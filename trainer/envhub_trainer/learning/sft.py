"""Supervised training: TRL's SFTTrainer, with each batch run as a token tree."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from envhub.errors import EnvhubError
from envhub.sdk.trajectory import Tokens
from envhub_trainer.learning.learner import Learner

IGNORED = -100
_CHECKPOINTING = next(filter(partial(hasattr, SFTConfig), ("activation_checkpointing", "gradient_checkpointing")))
Labelled: TypeAlias = dict[str, list[int]]
"""A row as TRL takes it: `input_ids`, and `labels` that are IGNORED outside the assistant's replies."""


def labelled_rows(calls: Sequence[Tokens]) -> list[Labelled]:
    """One row for a conversation, and another wherever its history was rewritten."""
    rows: list[Labelled] = []
    for call in calls:
        if not rows or list(call.prompt[: len(rows[-1]["input_ids"])]) != rows[-1]["input_ids"]:
            rows.append({"input_ids": [], "labels": []})
        row = rows[-1]
        row["labels"] += [IGNORED] * (len(call.prompt) - len(row["input_ids"])) + list(call.sampled)
        row["input_ids"] = [*call.prompt, *call.sampled]
    return rows


def fit(
    learner: Learner,
    tokenizer: Any,
    rows: list[Labelled],
    batch_size: int,
    rates: Sequence[float],
    max_grad_norm: float,
    end_step: Callable[[dict[str, float]], None],
) -> None:
    """Go through `rows` in order, at one learning rate for each batch."""
    for group in learner.optimizer.param_groups:
        group["initial_lr"] = 1.0
    schedule = torch.optim.lr_scheduler.LambdaLR(learner.optimizer, lambda step: rates[min(step, len(rates) - 1)])
    steps = _Steps(end_step)
    with tempfile.TemporaryDirectory() as unused, torch.random.fork_rng(devices=[]):
        arguments = _OneDevice(
            output_dir=unused,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            max_grad_norm=max_grad_norm,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            use_cpu=learner.network.device.type == "cpu",
            bf16=False,
            **{_CHECKPOINTING: False},  # The network does its own.
            dataloader_pin_memory=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = _TreeTrainer(
            learner.network.model,
            arguments,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            optimizers=(learner.optimizer, schedule),
            callbacks=[steps],
        )
        trainer.learner, trainer.steps = learner, steps
        trainer.accelerator.device_placement = False
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train()
        finally:
            learner.network.model.eval()


class _OneDevice(SFTConfig):  # type: ignore[misc]
    """The model stays where it was loaded, however many GPUs are visible."""

    n_gpu = property(lambda self: 1)
    place_model_on_device = property(lambda self: False)


class _Steps(TrainerCallback):  # type: ignore[misc]
    def __init__(self, end_step: Callable[[dict[str, float]], None]) -> None:
        self._end_step = end_step
        self.metrics: dict[str, float] = {}

    def on_step_end(self, *arguments: Any, **parts: Any) -> None:
        self._end_step(self.metrics)


class _TreeTrainer(SFTTrainer):  # type: ignore[misc]
    learner: Learner
    steps: _Steps

    def training_step(self, model: Any, inputs: dict[str, torch.Tensor], *counts: Any) -> torch.Tensor:
        """TRL's loss and gradient, with shared prefixes run once, within the token budget."""
        model.eval()  # As in sampling: no dropout.
        metrics = self.learner.imitate(list(map(_calls, inputs["input_ids"].tolist(), inputs["labels"].tolist())))
        gradients = [value.grad for value in self.learner.network.parameters().values() if value.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if not norm.isfinite():
            raise EnvhubError("The gradient is not finite, so it was not applied. Lower the learning rate.")
        self.steps.metrics = metrics | {"grad_norm": norm.item()}
        return torch.tensor(metrics["loss"], device=self.args.device)

    def _send_telemetry(self) -> None:
        """envhub tells no one what its users train."""


def _calls(ids: list[int], labels: list[int]) -> list[Tokens]:
    spans = [
        list(places) for ignored, places in groupby(range(len(ids)), lambda i: labels[i] == IGNORED) if not ignored
    ]
    return [Tokens(tuple(ids[: span[0]]), tuple(ids[span[0] : span[-1] + 1]), (0.0,) * len(span), 0) for span in spans]
