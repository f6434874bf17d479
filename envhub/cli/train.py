"""The `train` and `sft` commands."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from envhub.cli.doctor import print_plan
from envhub.cli.options import AsJson, EnvSettings, assignments
from envhub.cli.output import plugins_on_stderr, print_json, print_table, say
from envhub.terminal import counted, labelled

if TYPE_CHECKING:
    from envhub.parts.ranking import JudgeReport
    from envhub.rollout.summary import Summary
    from envhub.statistics import Estimate
    from envhub_trainer.run.result import SftResult, TrainResult
    from envhub_trainer.run.settings import Given


_Model = Annotated[
    str | None,
    Option(help="A Hugging Face id, a folder, or run:NAME[@STEP] to go on from. By default, one that suits."),
]
_Run = Annotated[str | None, Option(help="The run's name.")]
_Resume = Annotated[bool, Option("--resume", help="Continue the named run, or the latest of ENV.")]
_ConfigFile = Annotated[Path | None, Option(metavar="FILE.toml", help="Training settings. Flags override them.")]
_Options = Annotated[
    list[str] | None, Option("--option", "-o", metavar="KEY=VALUE", help="Any setting in the docs. Repeatable.")
]
_LearningRate = Annotated[float | None, Option("--learning-rate", "--lr", help="AdamW's step size.")]
_Seed = Annotated[int | None, Option(help="Decides the LoRA's start, the tasks' order and the sampling.")]
_Split = Annotated[str | None, Option(help="The held-out split: val or test.")]
_Minutes = Annotated[float | None, Option(help="Stop after this much time, with a held-out score. It can be resumed.")]
_Track = Annotated[list[str] | None, Option(help="Also log to tensorboard or wandb. Repeatable.")]


def train(
    envs: Annotated[list[str], Argument(metavar="ENV...", help="Names or paths. Several make a mixture.")],
    model: _Model = None,
    steps: Annotated[int | None, Option(help="The step to train up to.")] = None,
    minutes: _Minutes = None,
    run: _Run = None,
    resume: _Resume = False,
    config: _ConfigFile = None,
    env_settings: EnvSettings = None,
    options: _Options = None,
    weights: Annotated[
        list[str] | None, Option("--weight", metavar="ENV=N", help="An environment's share of a mixture. 1 by default.")
    ] = None,
    groups: Annotated[int | None, Option(help="Tasks in each step.")] = None,
    group_size: Annotated[int | None, Option(help="Rollouts of each task.")] = None,
    learning_rate: _LearningRate = None,
    loss: Annotated[str | None, Option(help="grpo, dapo, dr_grpo, gspo or cispo.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest reply.")] = None,
    seed: _Seed = None,
    split: _Split = None,
    eval_tasks: Annotated[int | None, Option("-n", "--eval-tasks", help="Held-out tasks to score.")] = None,
    backend: Annotated[str | None, Option(help="local or vllm.")] = None,
    vllm_url: Annotated[list[str] | None, Option(help="Sample on the vLLM server at this address. Repeatable.")] = None,
    max_lag: Annotated[int | None, Option(help="Play on while it learns, up to this many versions behind.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the environment on this Ray cluster.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the settings and a memory estimate, and stop.")] = False,
    server: Annotated[str | None, Option(metavar="URL", help="Keep the model on this `envhub serve`.")] = None,
    judge: Annotated[str | None, Option(metavar="MODEL[@URL]", help="Train on this model's ranking of groups.")] = None,
    judge_weight: Annotated[float | None, Option(help="Under 1, blend that with the environment's reward.")] = None,
    rubric: Annotated[str | None, Option(help="What the judge should look for.")] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL[@URL]", help="Learn from expert, a baseline or a model, on its own episodes.")
    ] = None,
    teacher_weight: Annotated[float | None, Option(help="Under 1, blend the teacher with the reward.")] = None,
    base_url: Annotated[str | None, Option(help="The endpoint of the judge, or with none, of the teacher.")] = None,
    track: _Track = None,
    as_json: AsJson = False,
) -> None:
    """Train a LoRA on an environment with GRPO."""
    import envhub_trainer
    from envhub_trainer.hardware.launch import leads
    from envhub_trainer.run.settings import flags_to_repeat

    flags = {
        "teacher": teacher,
        "teacher_weight": teacher_weight,
        "judge_weight": judge_weight,
        "server": server,
        "model": model,
        "steps": steps,
        "minutes": minutes,
        "run": run,
        "resume": resume or None,
        "env": assignments(env_settings, "--set") or None,
        "weights": assignments(weights, "--weight") or None,
        "groups": groups,
        "group_size": group_size,
        "learning_rate": learning_rate,
        "loss": loss,
        "max_tokens": max_tokens,
        "seed": seed,
        "split": split,
        "eval_tasks": eval_tasks,
        "backend": backend,
        "vllm_url": vllm_url or None,
        "max_lag": max_lag,
        "ray": ray,
        "track": track or None,
    }
    given = _with_judge_flags(_given(config, options, flags), judge, rubric, base_url)
    if dry_run:
        _print_dry_run(envs, given, as_json)
        return
    with plugins_on_stderr():
        result = envhub_trainer.train(envs, given)
    if not leads():
        return
    if as_json:
        print_json(asdict(result))
        return
    where = flags_to_repeat(vllm_url or (), backend, ray)
    more = f"--steps {2 * result.steps or 10}"
    if result.out_of_time:
        more = f"--minutes {_stored_settings(result.run)['minutes']:g}"
    _print_result(result, f"envhub train {shlex.join(envs)} --run {result.run} --resume {more}{where}")


def _with_judge_flags(given: "Given", judge: str | None, rubric: str | None, base_url: str | None) -> "Given":
    """Add the flags that describe a judge or a teacher, whether a flag or the config file names it."""
    from envhub_trainer.run.settings import given_settings

    named = given.values.get("judge")
    if isinstance(named, str):
        given = given_settings(given, {"judge": {"model": named}})
    if base_url and given.values.get("teacher") and not (judge or named):
        given = given_settings(given, {"teacher_endpoint": {"base_url": base_url}})
        base_url = None
    judging = _present({"model": judge, "rubric": rubric, "base_url": base_url})
    return given_settings(given, {"judge": judging}) if judging else given


def _print_dry_run(envs: list[str], given: "Given", as_json: bool) -> None:
    from envhub_trainer.run.dry_run import dry_run

    with plugins_on_stderr():
        found = dry_run(envs, given)
    if as_json:
        print_json(found)
        return
    if found["choice"]:
        say(f"{found['choice']}\n")
    print_table(["setting", "value"], ([key, json.dumps(value)] for key, value in found["config"].items()))
    if found["plan"]:
        say()
        print_plan(found["plan"], found["memory"])


def sft(
    env: Annotated[str | None, Argument(metavar="[ENV]", help="With --data it only scores the model.")] = None,
    teacher: Annotated[str | None, Option(help="expert, which is the default, or a model as in `eval`.")] = None,
    data: Annotated[Path | None, Option(metavar="FILE.jsonl", help="Chats to learn, in place of a teacher.")] = None,
    model: _Model = None,
    tasks: Annotated[int | None, Option("-n", "--tasks", help="Training tasks for the teacher to play.")] = None,
    rollouts: Annotated[int | None, Option("-r", "--rollouts", help="Tries at each task. The best is kept.")] = None,
    min_reward: Annotated[float | None, Option(help="Keep no episode under this.")] = None,
    base_url: Annotated[str | None, Option(help="The teacher's OpenAI-compatible endpoint.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data.")] = None,
    steps: Annotated[int | None, Option(help="Batches to train on, in place of --epochs.")] = None,
    minutes: _Minutes = None,
    batch_size: Annotated[int | None, Option(help="Conversations in each step.")] = None,
    learning_rate: _LearningRate = None,
    run: _Run = None,
    resume: _Resume = False,
    config: _ConfigFile = None,
    env_settings: EnvSettings = None,
    options: _Options = None,
    seed: _Seed = None,
    split: _Split = None,
    eval_tasks: Annotated[int | None, Option(help="Held-out tasks to score.")] = None,
    track: _Track = None,
    as_json: AsJson = False,
) -> None:
    """Teach a LoRA to imitate an expert, a stronger model or a chat file."""
    import envhub_trainer

    flags = {
        "teacher": teacher,
        "data": data,
        "tasks": tasks,
        "rollouts": rollouts,
        "min_reward": min_reward,
        "base_url": base_url,
        "model": model,
        "epochs": epochs,
        "steps": steps,
        "minutes": minutes,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "run": run,
        "seed": seed,
        "split": split,
        "eval_tasks": eval_tasks,
        "resume": resume or None,
        "env": assignments(env_settings, "--set") or None,
        "track": track or None,
    }
    with plugins_on_stderr():
        result = envhub_trainer.sft(env, _given(config, options, flags))
    if as_json:
        print_json(asdict(result))
    elif result.out_of_time:
        _print_result(result, f"envhub sft --run {result.run} --resume")
    else:
        played = _env_arguments(_stored_settings(result.run))
        _print_result(result, f"envhub train {played} --model run:{result.run}")


def _given(config: Path | None, options: list[str] | None, flags: Mapping[str, Any]) -> "Given":
    """Lay the flags over the options, and those over the config file."""
    from envhub_trainer.config import layered, normalized
    from envhub_trainer.run.settings import given_settings

    return given_settings(config, layered(normalized(assignments(options, "--option")), _present(flags)))


def _present(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def _stored_settings(run: str) -> dict[str, Any]:
    from envhub.store.database import Store
    from envhub.store.runs import find_run

    with Store() as store:
        return find_run(store, run).config


def _env_arguments(config: Mapping[str, Any]) -> str:
    """Write the environment of a run of `sft`, and the settings that it was given, without secrets."""
    words = config["references"][:1] or ["ENV"]
    for key, value in config["env"].items():
        if key in config["env_keys_given"]:
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    return shlex.join(words)


def _print_result(result: "TrainResult | SftResult", train_on: str) -> None:
    steps, config = counted(result.steps, "step"), _stored_settings(result.run)
    if result.before and result.after:
        tasks = counted(result.after.episodes, f"{result.split} task")
        env = labelled(result.env, result.labels)
        say(f"\n{result.run}: {steps}, scored on {tasks} of {env}\n")
        stages = {"before": result.before, "warm start": getattr(result, "warm_start", None), "after": result.after}
        _print_scores({name: summary for name, summary in stages.items() if summary})
        _print_gains({"after - before": result.gain, "after - warm start": getattr(result, "rl_gain", None)})
    else:
        say(f"\n{result.run}: {steps} on {result.env}. It has no held-out tasks, and so no score.")
    is_untrained = result.out_of_time and not result.steps
    if is_untrained:
        say("\nThe time ran out before the first step, so the adapter is unchanged.")
    elif result.out_of_time:
        say(f"\nThe time ran out after {result.steps} of {config['steps']} steps.")
    if judged := getattr(result, "judge", None):
        _print_judge(judged)
    for warning in result.warnings:
        say(f"\nWarning: {warning}")
    if not (had_signal := getattr(result, "had_signal", True)):
        say("\nNo step had a signal, so the adapter is unchanged and there is nothing to export.")
    if (best := getattr(result, "best_step", None)) not in (None, result.steps):
        say(f"\nStep {best} scored higher on val. It is kept, as run:{result.run}@best.")
    model = shlex.quote(result.model)
    say(f"\nAdapter: {result.adapter}\n\nNext:")
    # The base model gets these too, or their effect would count as training's.
    aids = "".join(f" --{aid}" for aid in ("constrain", "shorten") if config.get(aid))
    for reference in config["references"] or ["ENV"]:
        say(f"  Compare:   envhub eval {shlex.quote(reference)} --model run:{result.run} --model {model}{aids}")
    if result.gain:
        say(f"  Changes:   envhub runs diff {result.run}")
    say("  Look:      envhub ui")
    say(f"  Train on:  {train_on}")
    if had_signal and not is_untrained:
        say(f"  Serve it:  envhub serve --model run:{result.run}")
        say(f"  Export:    envhub export {result.run}")
        if config.get("shorten"):
            say("\nIt learned with old tool results shortened. A server shortens nothing, so its client must.")
        if config.get("constrain"):
            say("\nIt learned within a grammar, so requests must send theirs. The export's README shows how.")


def _print_scores(stages: Mapping[str, "Summary"]) -> None:
    from envhub.evaluation.tables import interval

    scores = list(stages.values())
    rows = [["reward", *(f"{score.reward:.3f}" for score in scores)]]
    rows.append(["95% interval", *(interval(score.ci95) for score in scores)])
    for name in dict.fromkeys(name for score in scores for name in score.metrics):
        rows.append([name, *(f"{score.metrics.get(name, 0):.3f}" for score in scores)])
    for name in ("errors", "truncated"):
        if any(getattr(score, name) for score in scores):
            rows.append([f"{name} (count)", *(str(getattr(score, name)) for score in scores)])
    print_table(["", *stages], rows, numbers_from=1)


def _print_gains(gains: Mapping[str, "Estimate | None"]) -> None:
    from envhub.evaluation.tables import interval

    rows = [[name, f"{gain.mean:+.3f}", interval(gain.ci95), _verdict(gain)] for name, gain in gains.items() if gain]
    if rows:
        say()
        print_table(["paired", "difference", "95% interval", ""], rows, numbers_from=1)


def _verdict(gain: "Estimate") -> str:
    if not gain.excludes_zero:
        return "within noise"
    return "better" if gain.mean > 0 else "worse"


def _print_judge(report: "JudgeReport") -> None:
    from envhub.evaluation.tables import dollars

    cost = "no known price" if report.cost is None else dollars(report.cost)
    groups, pairs = counted(report.groups, "group"), counted(report.pairs, "pair")
    say(f"\nJudge: {groups}, with {report.dropped} dropped and {report.cached} from the cache.")
    say(f"It took {report.input_tokens:,} + {report.output_tokens:,} tokens ({cost}).")
    if report.agreement is not None:
        say(f"It put {report.agreement:.0%} of {pairs} in the order of the environment's own reward.")
