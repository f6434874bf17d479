"""Starting a run from another run's checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envhub.errors import InputError
from envhub.store.database import Store
from envhub.store.runs import find_checkpoint
from envhub_trainer.runs.config import RunConfig


@dataclass(frozen=True)
class Origin:
    name: str
    """As `run:NAME@STEP`."""
    base: str
    folder: Path
    inherited: dict[str, Any]


def find_origin(store: Store, asked: RunConfig) -> Origin | None:
    if not asked.model or not asked.model.startswith("run:"):
        return None
    run, step, folder = find_checkpoint(store, asked.model)
    rank = run.config["lora_rank"]
    shape = {"lora_rank": rank, "lora_alpha": run.config["lora_alpha"] or 2 * rank}
    for key in sorted(shape.keys() & asked.model_fields_set):
        if getattr(asked, key) != shape[key]:
            raise InputError(f"{asked.model} has {key} = {shape[key]:g}, which its weights fix. Leave {key} out.")
    return Origin(f"run:{run.name}@{step}", run.model, folder, shape | {"template": run.config["template"]})
