"""The model card of an exported run."""

import json
from collections.abc import Mapping
from pathlib import Path

from envhub.evaluation.tables import markdown_text as plain
from envhub.evaluation.tables import number
from envhub.rollout.summary import Summary
from envhub.store.runs import Run
from envhub.terminal import labelled


def model_card(run: Run, step: int, held_out: Mapping[int, Summary], merged: bool, command: str) -> str:
    """It names a base model's folder, and never its path or the environment's settings, which may be private."""
    config, on_hub = run.config, not Path(run.model).is_absolute()
    front = {"library_name": "transformers" if merged else "peft", "tags": ["envhub", run.method]}
    front |= {"base_model": run.model} if on_hub else {}
    env = labelled(" ".join(filter(None, [run.env, run.env_version])), config.get("labels", ()))
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---", ""]
    lines += [f"# {plain(run.name)}", ""]
    lines += [
        f"{plain(run.model if on_hub else Path(run.model).name)} with a LoRA of rank {config['lora_rank']}"
        f"{', merged' if merged else ''}, after {step} steps of {run.method.upper()} on {plain(env)}, with envhub."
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
    names = list(dict.fromkeys(name for one in shown.values() for name in one.metrics))
    rows = [["", *(f"Step {at}" for at in shown)], ["---"] * (len(shown) + 1)]
    rows.append(["reward", *(number(one.reward) for one in shown.values())])
    rows += [[plain(name), *(number(one.metrics.get(name)) for one in shown.values())] for name in names]
    rows.append(["episodes that failed", *(str(one.errors) for one in shown.values())])
    lines += [f"| {' | '.join(row)} |" for row in rows]
    method = f"Means over {held_out[step].episodes} tasks of `{config['split']}`,"
    method += f" at temperature {config['eval_temperature']:g}."
    caution = " Tuning uses that split, so `envhub eval` on `test` is the fairer figure." * (config["split"] == "val")
    return "\n".join([*lines, "", method + caution, ""])
