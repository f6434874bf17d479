"""Users' models and their checkpoints."""

import io
import re
import secrets
import shutil
import time
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from envhub.errors import did_you_mean
from envhub.store.runs import checkpoint_folder, checkpoints_in
from envhub_trainer.backends.checkpoints import ADAPTER_FILES
from envhub_trainer.server.config import MAX_MODELS, NAME, Refusal
from envhub_trainer.server.database import Database

TAG = r"[A-Za-z0-9_-]{1,64}"
BLANK = "blank"
"""The id of the LoRA that changes nothing, which serves the base model and from which every model starts."""


@dataclass(frozen=True)
class Model:
    id: str
    owner: str
    name: str
    step: int
    created: float
    baseline: str | None


@dataclass(frozen=True)
class Adapter:
    model: str
    step: int
    home: Path
    is_guest: bool = False
    """It has a rank and layers of its own, as a model of Tinker's API does."""

    @property
    def folder(self) -> Path:
        return checkpoint_folder(self.home, self.step)


class Models:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database, self._folder = database, folder
        self.blank = Adapter(BLANK, 0, folder / BLANK)

    def of(self, owner: str) -> list[Model]:
        return [
            Model(**row) for row in self._database.query("SELECT * FROM models WHERE owner = ? ORDER BY name", owner)
        ]

    def find(self, owner: str, name: str) -> Model:
        if rows := self._database.query("SELECT * FROM models WHERE owner = ? AND name = ?", owner, name):
            return Model(**rows[0])
        hint = did_you_mean(name, (model.name for model in self.of(owner)))
        raise Refusal(404, f"There is no model {name[:120]!r}.{hint}", "model", "model_not_found")

    def adapter(self, model: Model, step: int | None = None) -> Adapter:
        if step is not None and step not in self.steps(model):
            raise Refusal(404, f"{model.name} has no checkpoint {step}.", "model", "model_not_found")
        return Adapter(model.id, model.step if step is None else step, self._folder / model.id)

    def resolve(self, owner: str, reference: str) -> Adapter:
        """`NAME`, or `NAME@STEP`. Either may end in a trajectory's `+TAG`."""
        parts = re.fullmatch(rf"({NAME})(?:@([0-9]{{1,8}}))?(?:\+{TAG})?", reference)
        name, step = parts.groups() if parts else (reference, None)
        return self.adapter(self.find(owner, name), int(step) if step else None)

    def steps(self, model: Model) -> list[int]:
        """A folder past the model's step is of a step that was never committed."""
        return [step for step in checkpoints_in(self._folder / model.id) if step <= model.step]

    def create(self, owner: str, name: str, fork: str | None, exist_ok: bool) -> Model:
        weights = self.resolve(owner, fork) if fork else self.blank
        model = Model(secrets.token_hex(8), owner, name, 0, time.time(), None)
        with self._database.transaction() as connection:
            if taken := {owned.name: owned for owned in self.of(owner)}:
                if name in taken and exist_ok:
                    return taken[name]
                if name in taken:
                    raise Refusal(409, f"There is already a model named {name!r}.", "name")
                if len(taken) >= MAX_MODELS:
                    raise Refusal(409, f"A key has at most {MAX_MODELS} models. Delete one.")
            first = self.adapter(model).folder
            shutil.copytree(self.blank.folder, first)
            shutil.copyfile(weights.folder / ADAPTER_FILES[1], first / ADAPTER_FILES[1])
            connection.execute("INSERT INTO models VALUES (?, ?, ?, ?, ?, ?)", tuple(vars(model).values()))
        return model

    def delete(self, model: Model) -> None:
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM models WHERE id = ?", (model.id,))
        self.remove_files(model.id)

    def remove_files(self, model: str) -> None:
        shutil.rmtree(self._folder / model, ignore_errors=True)

    def remove_orphans(self) -> None:
        """What a crash left of a model that was being made or deleted."""
        known = {BLANK, *(row["id"] for row in self._database.query("SELECT id FROM models"))}
        for folder in self._folder.iterdir():
            if folder.name not in known:
                self.remove_files(folder.name)

    def prune(self, model: Model, latest: int, keep: Collection[int]) -> None:
        for step in self.steps(model)[:-latest]:
            if step not in keep:
                folder = Adapter(model.id, step, self._folder / model.id).folder
                shutil.rmtree(folder.rename(folder.with_name(f"pruned-{secrets.token_hex(4)}")))

    def archive(self, adapter: Adapter) -> bytes:
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name in ADAPTER_FILES:
                archive.write(adapter.folder / name, name)
        return data.getvalue()
