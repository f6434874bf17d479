"""Writing a run's model so that it works with no envhub."""

import json
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envhub.errors import EnvhubError, InputError, describe
from envhub.evaluation.tables import interval, number
from envhub.evaluation.tables import markdown_text as plain
from envhub.rollout.summary import Summary
from envhub.store.database import Store
from envhub.store.runs import RunInfo, RunLog, find_checkpoint
from envhub.terminal import counted, labelled
from envhub_trainer.backends.checkpoints import ADAPTER_FILES, Position
from envhub_trainer.backends.vllm_servers import max_lora_rank, max_model_len
from envhub_trainer.hardware.launch import require_training
from envhub_trainer.run.serving import parser_flags
from envhub_trainer.tokens.compact import FixedPrompt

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
    """Export the checkpoint `NAME[@STEP]`. The folder appears whole or not at all."""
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
            fixed_prompt = FixedPrompt.read(checkpoint)
            renderer = (_write_merged(run, adapter, staged) if merge else _renderer(run)).compacted(fixed_prompt)
            if fixed_prompt:
                fixed_prompt.write(staged)
            flags = ["--max-model-len", str(_context(run))]
            flags += parser_flags(renderer.template, str(renderer.tokenizer.chat_template))
            renderer.tokenizer.chat_template = renderer.template.as_jinja()
            renderer.tokenizer.save_pretrained(staged)
            command = _serving(
                run, Path(run.model).name if Path(run.model).is_absolute() else run.model, Path(), merge, flags
            )
            (staged / "README.md").write_text(_model_card(run, step, held_out, merge, command), "utf-8")
            staged.replace(folder)
    except (OSError, SafetensorError) as error:
        raise EnvhubError(f"Cannot export to {folder}. {describe(error)}") from error
    return Exported(run.name, step, folder, merge, _serving(run, run.model, folder, merge, flags))


def _context(run: RunInfo) -> int:
    from envhub_trainer.model.loading import load_config

    longest = getattr(load_config(run.model).get_text_config(), "max_position_embeddings", None)
    return max_model_len(run.config.get("max_context"), longest)


def _renderer(run: RunInfo) -> "Renderer":
    from envhub_trainer.model.loading import load_tokenizer
    from envhub_trainer.tokens.renderer import Renderer

    return Renderer(load_tokenizer(run.model), run.config["template"])


def _write_merged(run: RunInfo, adapter: Path, folder: Path) -> "Renderer":
    import torch
    from peft import PeftModel
    from transformers import GenerationConfig

    from envhub_trainer.hardware.devices import weight_dtype
    from envhub_trainer.model.loading import load

    dtype = weight_dtype(run.config.get("trained_in", "float32"))
    base, renderer = load(run.model, torch.device("cpu"), dtype, run.config["template"])
    model: Any = PeftModel.from_pretrained(base, str(adapter), torch_device="cpu").merge_and_unload()
    # The base's own defaults, such as a repetition penalty, are not what it trained with.
    model.generation_config = GenerationConfig(
        eos_token_id=sorted(renderer.stop_ids), pad_token_id=renderer.tokenizer.pad_token_id
    )
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return renderer


def _serving(run: RunInfo, base: str, folder: Path, merged: bool, flags: list[str]) -> str:
    words = ["vllm", "serve", str(folder) if merged else base, "--host", "127.0.0.1"]
    if merged:
        words += ["--served-model-name", run.name]
    else:
        words += ["--enable-lora", "--max-lora-rank", str(max_lora_rank(run.config["lora_rank"]))]
        words += ["--lora-modules", f"{run.name}={folder}", "--chat-template", str(folder / "chat_template.jinja")]
        words += ["--generation-config", "vllm"]
    return shlex.join(words + flags)


def _model_card(run: RunInfo, step: int, held_out: Mapping[int, Summary], merged: bool, command: str) -> str:
    """Write the model card. It leaves out a base model's path and the environment's settings, which may be private."""
    config, on_hub = run.config, not Path(run.model).is_absolute()
    front = {"library_name": "transformers" if merged else "peft", "tags": ["envhub", run.method]}
    front |= {"base_model": run.model} if on_hub else {}
    env = labelled(" ".join(filter(None, [run.env, run.env_version])), config.get("labels", ()))
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---", ""]
    lines += [f"# {plain(run.name)}", ""]
    lines += [
        f"{plain(run.model if on_hub else Path(run.model).name)} with a LoRA of rank {config['lora_rank']}"
        f"{', merged' if merged else ''}, after {counted(step, 'step')} of {run.method.upper()} "
        f"on {plain(env)}, with envhub."
        + (f" It began from {plain(config['origin'])}." if config.get("origin") else "")
        + (" It trained and was scored on a 4-bit copy of the base." if config.get("quantize") else ""),
        "",
        "Its chat template writes the prompts that it trained on.",
        "",
        *("```sh", command, "```", "", "## Held-out results", ""),
    ]
    if step not in held_out:
        return "\n".join([*lines, "This checkpoint was not scored.", ""])
    shown = {at: held_out[at] for at in dict.fromkeys((0, step)) if at in held_out}
    names = list(dict.fromkeys(name for summary in shown.values() for name in summary.metrics))
    rows = [["", *(f"Step {at}" for at in shown)], ["---"] * (len(shown) + 1)]
    rows.append(["reward", *(number(summary.reward) for summary in shown.values())])
    rows.append(["95% interval", *(interval(summary.ci95) for summary in shown.values())])
    rows += [[plain(name), *(number(summary.metrics.get(name)) for summary in shown.values())] for name in names]
    rows.append(["episodes that failed", *(str(summary.errors) for summary in shown.values())])
    lines += [f"| {' | '.join(row)} |" for row in rows]
    method = f"Means over {counted(held_out[step].episodes, 'task')} of `{config['split']}`,"
    method += f" at temperature {config['eval_temperature']:g}."
    caution = " Tuning uses that split, so `envhub eval` on `test` is the fairer figure." * (config["split"] == "val")
    return "\n".join([*lines, "", method + caution, ""])
