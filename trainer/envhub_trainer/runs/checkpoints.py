"""A run's folder: a checkpoint after each step, and the finished adapter.

Each is written under another name and then renamed, so any folder that exists is whole.
"""

import shutil
from pathlib import Path

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from envhub.errors import EnvhubError, describe
from envhub.store.runs import checkpoints_in
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.network import Network
from envhub_trainer.runs.position import ADAPTER_FILES, Position, damaged


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int) -> None:
        self._run, self._root, self._keep = run_folder, run_folder / "checkpoints", keep

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:08}"

    def save(self, position: Position, learner: Learner) -> Path:
        staged = _emptied(self._root / "partial")
        # "auto" would ask the Hub about the base model at every step.
        learner.network.model.save_pretrained(staged, save_embedding_layers=False)
        (staged / "README.md").unlink(missing_ok=True)
        torch.save(learner.optimizer.state_dict(), staged / "optimizer.pt")
        position.write(staged)
        _replace(staged, self.folder(position.step))
        return self.folder(position.step)

    def prune(self) -> None:
        for folder in self._saved()[: -self._keep]:
            shutil.rmtree(folder.rename(_emptied(self._root / "partial") / "old").parent)

    def latest(self) -> Position:
        if not (saved := self._saved()):
            raise EnvhubError(f"There is no checkpoint in {self._root}. Start a new run.")
        return Position.read(saved[-1])

    def restore(self, position: Position, learner: Learner) -> Path:
        folder = self.folder(position.step)
        try:
            set_peft_model_state_dict(learner.network.model, load_file(folder / "adapter_model.safetensors"))
            learner.optimizer.load_state_dict(torch.load(folder / "optimizer.pt", "cpu", weights_only=True))
        except Exception as error:  # safetensors, pickle and torch each raise their own kinds.
            raise damaged(folder, error) from error
        return folder

    def export(self, step: int) -> Path:
        """Copy a checkpoint's adapter to the run's `adapter` folder, whose path never changes."""
        return _copy_adapter(self.folder(step), self._run / "adapter")

    def keep_origin(self, checkpoint: Path) -> None:
        """Copy the adapter that the run starts from, whose own run may move on or be deleted."""
        Position.read(checkpoint)
        _copy_adapter(checkpoint, self._run / "origin")

    def restore_origin(self, network: Network) -> None:
        try:
            set_peft_model_state_dict(network.model, load_file(self._run / "origin" / "adapter_model.safetensors"))
        except Exception as error:
            raise EnvhubError(f"Cannot read the adapter that the run starts from. {describe(error)[:200]}") from error

    def _saved(self) -> list[Path]:
        return list(checkpoints_in(self._run).values())


def _copy_adapter(checkpoint: Path, folder: Path) -> Path:
    staged = _emptied(folder.with_suffix(".partial"))
    for name in ADAPTER_FILES:
        shutil.copyfile(checkpoint / name, staged / name)
    _replace(staged, folder)
    return folder


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _replace(staged: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    staged.rename(folder)
