"""A run's folder: a checkpoint after each step, and the finished adapter.

Each is written under another name and then renamed, so any folder that exists is whole.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path

import torch
from peft import set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from envhub.errors import EnvhubError, describe
from envhub.store.runs import checkpoint_folder, checkpoints_in
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.network import Network
from envhub_trainer.runs.position import ADAPTER_FILES, Position, damaged

_RANDOM = "random.safetensors"


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int) -> None:
        self._run, self._root, self._keep = run_folder, run_folder / "checkpoints", keep

    def folder(self, step: int) -> Path:
        return checkpoint_folder(self._run, step)

    def save(self, position: Position, learner: Learner) -> Path:
        with _staging(self._root / "partial", self.folder(position.step)) as staged:
            save_adapter(learner.network, staged)
            with (staged / "optimizer.pt").open("wb") as file:  # Given a path, torch hides why a write failed.
                torch.save(learner.optimizer.state_dict(), file)
            # envhub's own seeds derive from the step. This is for a loss that draws numbers.
            save_file({"torch": torch.get_rng_state()}, staged / _RANDOM)
            position.write(staged)
        return self.folder(position.step)

    def prune(self, spared: Collection[int | None] = ()) -> None:
        for step, folder in list(checkpoints_in(self._run).items())[: -self._keep]:
            if step not in spared:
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
            if (folder / _RANDOM).exists():
                torch.set_rng_state(load_file(folder / _RANDOM)["torch"])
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


def save_adapter(network: Network, folder: Path) -> None:
    """The files of PEFT's `save_pretrained`, which spends a third of a second on matching names."""
    name = network.model.active_adapter
    weights = {key.replace(f".{name}.", "."): value.detach() for key, value in network.parameters().items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    config = copy(network.model.peft_config[name])
    config.inference_mode = True
    config.save_pretrained(folder)


def _copy_adapter(checkpoint: Path, folder: Path) -> Path:
    with _staging(folder.with_suffix(".partial"), folder) as staged:
        for name in ADAPTER_FILES:
            shutil.copyfile(checkpoint / name, staged / name)
    return folder


@contextmanager
def _staging(staged: Path, folder: Path) -> Iterator[Path]:
    try:
        yield _emptied(staged)
        for path in (*staged.iterdir(), staged):
            _flush(path)
    except (OSError, SafetensorError, RuntimeError) as error:
        shutil.rmtree(staged, ignore_errors=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise EnvhubError(f"Cannot write {folder}. If the disk is full, free some space. {describe(cause)}") from error
    if folder.exists():
        folder.rename(_emptied(staged.with_suffix(".old")) / "old")
    staged.rename(folder)
    _flush(folder.parent)
    shutil.rmtree(staged.with_suffix(".old"), ignore_errors=True)


def _flush(path: Path) -> None:
    """Without this, a power cut can keep the rename and lose the files' contents."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
