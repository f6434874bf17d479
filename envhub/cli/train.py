"""The `train` command."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from envhub.cli.options import AsJson, EnvName, EnvSettings, assignments
from envhub.cli.output import plugins_on_stderr, print_json, print_table, say
from envhub.terminal import labelled

if TYPE_CHECKING:
    from envhub_trainer.runs.result import TrainResult


def train(
    env: EnvName,
    model: Annotated[str | None, Option(help="A Hugging Face id or a folder. By default, one that fits.")] = None,
    steps: Annotated[int | None, Option(help="The step to train up to.")] = None,
    run: Annotated[str | None, Option(help="The run's name.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the named run, or the latest of ENV.")] = False,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Training settings. Flags override them.")] = None,
    env_settings: EnvSettings = None,
    options: Annotated[
        list[str] | None,
        Option("--option", "-o", metavar="KEY=VALUE", help="Any training setting, as in docs/training.md. Repeatable."),
    ] = None,
    groups: Annotated[int | None, Option(help="Tasks in each step.")] = None,
    group_size: Annotated[int | None, Option(help="Rollouts of each task.")] = None,
    learning_rate: Annotated[float | None, Option("--learning-rate", "--lr", help="AdamW's step size.")] = None,
    loss: Annotated[str | None, Option(help="grpo, dapo, dr_grpo, gspo or cispo.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest reply.")] = None,
    seed: Annotated[int | None, Option(help="Decides the LoRA's start, the tasks' order and the sampling.")] = None,
    split: Annotated[str | None, Option(help="The held-out split: val or test.")] = None,
    eval_tasks: Annotated[int | None, Option("-n", "--eval-tasks", help="Held-out tasks to score.")] = None,
    backend: Annotated[str | None, Option(help="local or vllm.")] = None,
    vllm_url: Annotated[str | None, Option(help="Sample on the vLLM server at this address.")] = None,
    track: Annotated[list[str] | None, Option(help="Also log to tensorboard or wandb. Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train a LoRA on an environment with GRPO."""
    from envhub.validation import validate
    from envhub_trainer.runs import start
    from envhub_trainer.runs.config import TrainConfig, layered, normalized

    flags = {
        "model": model,
        "steps": steps,
        "run": run,
        "resume": resume or None,
        "env": assignments(env_settings, "--set") or None,
        "groups": groups,
        "group_size": group_size,
        "learning_rate": learning_rate,
        "loss": loss,
        "max_tokens": max_tokens,
        "seed": seed,
        "split": split,
        "eval_tasks": eval_tasks,
        "backend": backend,
        "vllm_url": vllm_url,
        "track": track or None,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    settings = layered(normalized(assignments(options, "--option")), given)
    validate(TrainConfig, settings, "Training settings")
    with plugins_on_stderr():
        result = start.train(env, config, **settings)
    if as_json:
        print_json(asdict(result))
    else:
        _print_result(result, vllm_url, env_settings or [])


def _print_result(result: "TrainResult", vllm_url: str | None, env_settings: list[str]) -> None:
    before, after = result.before, result.after
    rows = [["reward", f"{before.reward:.3f}", f"{after.reward:.3f}"]]
    for name in before.metrics | after.metrics:
        rows.append([name, *(f"{summary.metrics.get(name, 0):.3f}" for summary in (before, after))])
    for name in ("errors", "truncated"):
        if getattr(before, name) or getattr(after, name):
            rows.append([f"{name} (count)", str(getattr(before, name)), str(getattr(after, name))])
    env = labelled(result.env, result.labels)
    say(f"\n{result.run}: {result.steps} steps, scored on {after.episodes} {result.split} tasks of {env}\n")
    print_table(["", "before", "after"], rows, numbers_from=1)
    for warning in result.warnings:
        say(f"\nWarning: {warning}")
    rank = next(rank for rank in (16, 32, 64, 128, 256, 512) if rank >= result.lora_rank)
    lora = f"--enable-lora --max-lora-rank {rank} --lora-modules {shlex.quote(f'{result.run}={result.adapter}')}"
    settings = "".join(f" --set {shlex.quote(pair)}" for pair in env_settings)
    server = f" --vllm-url {shlex.quote(vllm_url)}" if vllm_url else ""
    say(f"\nAdapter: {result.adapter}\n\nNext:")
    say(f"  Compare:   envhub eval {result.env} --model run:{result.run} --model {shlex.quote(result.model)}{settings}")
    say("  Look:      envhub ui")
    say(f"  Train on:  envhub train {result.env} --run {result.run} --resume --steps {2 * result.steps or 10}{server}")
    say(f"  Serve it:  vllm serve {shlex.quote(result.model)} --host 127.0.0.1 {lora}")
