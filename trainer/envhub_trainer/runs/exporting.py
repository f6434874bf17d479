"""Writing a run's model so that it works with no envhub."""

import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envhub.errors import EnvhubError, InputError, describe
from envhub.store.database import Store
from envhub.store.runs import Run, RunLog, find_checkpoint
from envhub_trainer.runs.card import model_card
from envhub_trainer.runs.extras import require_training
from envhub_trainer.runs.position import ADAPTER_FILES, Position
from envhub_trainer.runs.servers import max_lora_rank

if TYPE_CHECKING:
    from envhub_trainer.tokens.renderer import Renderer


@dataclass(frozen=True)
class Exported:
    run: str
    step: int
    folder: Path
    merged: bool
    serve: str
    """The command that serves it."""


def export(reference: str, folder: Path | None, merge: bool) -> Exported:
    """`reference` is `NAME[@STEP]`. The folder appears whole or not at all."""
    with Store() as store:
        run, step, checkpoint = find_checkpoint(store, reference)
        held_out = RunLog(store, run.name).held_out()
    Position.read(checkpoint)
    folder = (folder or Path(run.name)).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Remove it, or name another folder with --out.")
    require_training("Exporting")

    from safetensors import SafetensorError

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".envhub-") as scratch:
            adapter, staged = Path(scratch, "adapter"), Path(scratch, "merged" if merge else "adapter")
            adapter.mkdir()
            for name in ADAPTER_FILES:  # At once, since a run that is under way prunes its checkpoints.
                shutil.copyfile(checkpoint / name, adapter / name)
            renderer = _write_merged(run, adapter, staged) if merge else _renderer(run)
            parser, renderer.tokenizer.chat_template = renderer.template.vllm_tool_parser, renderer.template.as_jinja()
            renderer.tokenizer.save_pretrained(staged)
            command = _serving(
                run, Path(run.model).name if Path(run.model).is_absolute() else run.model, Path(), merge, parser
            )
            (staged / "README.md").write_text(model_card(run, step, held_out, merge, command), "utf-8")
            staged.replace(folder)
    except (OSError, SafetensorError) as error:
        raise EnvhubError(f"Cannot export to {folder}. {describe(error)}") from error
    return Exported(run.name, step, folder, merge, _serving(run, run.model, folder, merge, parser))


def _renderer(run: Run) -> "Renderer":
    from envhub_trainer.model.loading import load_tokenizer
    from envhub_trainer.tokens.renderer import Renderer

    return Renderer(load_tokenizer(run.model), run.config["template"])


def _write_merged(run: Run, adapter: Path, folder: Path) -> "Renderer":
    import torch
    from peft import PeftModel
    from transformers import GenerationConfig

    from envhub_trainer.model.loading import load

    base, renderer = load(
        run.model, torch.device("cpu"), run.config.get("trained_in", "float32"), run.config["template"]
    )
    model: Any = PeftModel.from_pretrained(base, str(adapter), torch_device="cpu").merge_and_unload()
    # The base's own defaults, such as a repetition penalty, are not what it trained with.
    model.generation_config = GenerationConfig(
        eos_token_id=sorted(renderer.stop_ids), pad_token_id=renderer.tokenizer.pad_token_id
    )
    model.save_pretrained(folder)
    return renderer


def _serving(run: Run, base: str, folder: Path, merged: bool, parser: str | None) -> str:
    words = ["vllm", "serve", str(folder) if merged else base, "--host", "127.0.0.1"]
    if merged:
        words += ["--served-model-name", run.name]
    else:
        words += ["--enable-lora", "--max-lora-rank", str(max_lora_rank(run.config["lora_rank"]))]
        words += ["--lora-modules", f"{run.name}={folder}", "--chat-template", str(folder / "chat_template.jinja")]
        words += ["--generation-config", "vllm"]
    return shlex.join(words + (["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []))
