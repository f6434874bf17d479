"""Whether a local model plays with `constrain` and `compact`. Unless the user says, it plays as it was trained."""

import json
from pathlib import Path

from envhub.errors import InputError, newer_format
from envhub.evaluation.settings import EvalSettings
from envhub.files import read_text
from envhub.store.database import Store
from envhub.store.runs import list_runs, run_folder

CONSTRAIN_FILE, FORMAT = "constrain.json", 1
_COMPACT_FILE = "compact.json"


def aids_of(name: str, folder: Path, settings: EvalSettings, store: Store) -> dict[str, bool]:
    """Return those that are on, as sampling settings. `folder` need not exist: a model on the Hub has neither."""
    is_compact = (folder / _COMPACT_FILE).exists()
    if settings.compact and not is_compact:
        raise InputError(f"{name} was not trained with compact, so nothing says what its prompts may leave out.")
    if settings.compact is False and is_compact and (folder / "config.json").exists():
        raise InputError(f"The chat template of {name} always makes prompts compact. Evaluate its run or its adapter.")
    chosen = {
        "constrain": _trained_constrained(folder, store) if settings.constrain is None else settings.constrain,
        "compact": is_compact and settings.compact is not False,
    }
    return {setting: True for setting, is_on in chosen.items() if is_on}


def mark_constrained(folder: Path) -> None:
    """Record in an exported model's folder that it was trained with `constrain`."""
    (folder / CONSTRAIN_FILE).write_text(json.dumps({"format": FORMAT, "constrain": True}) + "\n")


def _trained_constrained(folder: Path, store: Store) -> bool:
    if not (file := folder / CONSTRAIN_FILE).exists():
        owners = (run for run in list_runs(store) if run_folder(run.name).resolve() in folder.resolve().parents)
        return any(run.config.get("constrain") for run in owners)
    try:
        mark = json.loads(read_text(file, 1 << 10))
        if mark["format"] <= FORMAT:
            return mark["constrain"] is True
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged. Give --constrain or --no-constrain.") from error
    raise newer_format(file, mark["format"], FORMAT)
