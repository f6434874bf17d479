"""Train each first-party environment, and score every stage on `test`, as Markdown tables.

python benchmarks/no_flags.py [ENV...] [--prefix NAME] [-n TASKS]    with no flags
python benchmarks/no_flags.py [ENV...] --small                       with configs/ENV.toml, where there is one
python benchmarks/no_flags.py ENV --prefix trial --split val -o steps=80 -o env.difficulty=medium

The runs are PREFIX-ENV. The same command resumes them, and plays no test twice. The third form tries other settings.
A run's minutes are the lesser of its elapsed time and its CPU time, so with OMP_NUM_THREADS=1 it can share a machine.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass
from operator import sub
from pathlib import Path

import envhub
from envhub.cli.options import assignments
from envhub.evaluation.fingerprint import describe_exam
from envhub.evaluation.players import resolve_player
from envhub.evaluation.records import Result
from envhub.evaluation.results import list_results
from envhub.evaluation.settings import EvalSettings
from envhub.files import read_toml
from envhub.hub.loading import environment
from envhub.statistics import paired_difference
from envhub.store.database import Store
from envhub.store.runs import RunLog, find_run, list_runs, run_folder
from envhub_trainer import train
from envhub_trainer.config import layered

TASKS = {
    **{"tic-tac-toe": 1000, "2048": 400, "temporal-clue": 400},
    **{"python-math": 200, "order-desk": 100, "email-search": 300},
}
BASE_TASKS = {"order-desk": 20, "email-search": 50}
"""The base model talks to its limit there, so it takes only the first tasks, and is paired on those."""
NOT_SMALL = ("order-desk", "email-search")
"""These have neither a recipe nor a config for SmolLM2-135M."""


@dataclass(frozen=True)
class Row:
    env: str
    base: Result
    baseline: Result
    """The best scripted player on this test, the expert aside."""
    warm_start: Result | None
    trained: Result
    expert: Result | None
    minutes: float

    @property
    def stages(self):
        return self.base, self.baseline, self.warm_start, self.trained, self.expert


def small_config(env):
    """Return the settings at which SmolLM2-135M was measured, where they are not the defaults."""
    file = Path(__file__).parent / "configs" / f"{env}.toml"
    return read_toml(file) if file.exists() else {}


def clocks():
    """Return the elapsed seconds, and the CPU seconds of this process and its children."""
    return time.monotonic(), sum(os.times()[:4])


def minutes_to_train(store, env, name, options):
    """Train a run, or finish it. Return the time of all its sittings, with loading and held-out checks."""
    status = {run.name: run.status for run in list_runs(store)}.get(name)
    sittings = run_folder(name) / "seconds.txt"
    if status != "finished":
        started = clocks()
        try:
            train(env, options, run=name, resume=status is not None)
        finally:
            if sittings.parent.exists():
                with sittings.open("a") as file:
                    print(min(map(sub, clocks(), started)), file=file)
    if sittings.exists():
        return sum(map(float, sittings.read_text().split())) / 60
    run = find_run(store, name)  # `envhub train` made it.
    return (run.updated - run.created) / 60


def result_of(store, name, model, **settings):
    """Return a model's stored result of this test, or else evaluate it."""
    env = environment(name, settings["env"])
    player = resolve_player(model, env, EvalSettings(**settings), store).player
    wanted = player, describe_exam(env, settings["split"], settings["n"], 0), True
    stored = (one for one in list_results(store, name) if (one.player, one.exam, one.scores.complete) == wanted)
    return next(stored, None) or envhub.evaluate(name, model, **settings).results[0]


def measure(store, env, name, tasks, split, options):
    minutes = minutes_to_train(store, env, name, options)
    run = find_run(store, name)

    def score(model, **more):
        settings = {"env": run.config["env"], "n": tasks, "split": split}
        return result_of(store, env, model, **settings | more)

    players = environment(env, run.config["env"]).players
    tricks = [player for player in players if player != "expert"]
    # Under the run's grammar and limit, so that only training is credited with the gain.
    as_trained = {"constrain": run.config.get("constrain"), "max_tokens": run.config["max_tokens"]}
    return Row(
        env,
        base=score(run.model, n=min(tasks, BASE_TASKS.get(env, tasks)), **as_trained),
        baseline=max(map(score, tricks), key=lambda result: result.reward),
        warm_start=score(f"run:{name}@warm-start") if RunLog(store, name).warm_start_step() else None,
        trained=score(f"run:{name}"),
        expert=score("expert") if "expert" in players else None,
        minutes=minutes,
    )


def with_interval(mean, ci95, sign=""):
    return f"{mean:{sign}z.2f} ({ci95[0]:{sign}z.2f} to {ci95[1]:{sign}z.2f})"


def lead(result, other):
    if other is None:
        return "-"
    shared = min(result.exam.tasks, other.exam.tasks)
    gap = paired_difference(result.task_rewards[:shared], other.task_rewards[:shared], result.exam.bounds)
    text = with_interval(gap.mean, gap.ci95, "+")
    return f"**{text}**" if gap.excludes_zero else text


def table(title, headers, rows):
    lines = (f"| {' | '.join(cells)} |" for cells in [headers, ["---"] * len(headers), *rows])
    return "\n".join([title, "", *lines])


def report(rows):
    stages = ["Base", "Best baseline", "After the warm start", "After RL", "Expert"]
    rewards, leads, passes = [], [], []
    for row in rows:
        name = f"`{row.env}`"
        cells = [with_interval(one.reward, one.ci95) if one else "-" for one in row.stages]
        cells[1] += f", `{row.baseline.model}`"
        rewards.append([name, *cells, f"{row.minutes:.0f}"])
        leads.append([name, *(lead(row.trained, other) for other in row.stages[:3]), str(row.trained.exam.tasks)])
        shares = (with_interval(one.scores.pass_at[1], one.scores.success_ci95) if one else "-" for one in row.stages)
        passes.append([f"{name}: {row.trained.exam.success_metric or 'correct'}", *shares])
    tables = (
        table(
            f"Reward on `{rows[0].trained.exam.split}`, with its 95% interval:",
            ["Environment", *stages, "Minutes"],
            rewards,
        ),
        table(
            "The final model's lead, paired by task. It is bold where its 95% interval excludes zero:",
            ["Environment", "Over the base", "Over the best baseline", "Over the warm start", "Tasks"],
            leads,
        ),
        table("The share of episodes that pass:", ["Environment", *stages], passes),
    )
    return "\n\n".join(tables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV", help="By default all six, or four with --small.")
    parser.add_argument("--small", action="store_true", help="Train SmolLM2-135M on the tasks in configs/.")
    parser.add_argument("--prefix", help="By default no-flags, or small.")
    parser.add_argument("-n", type=int, help="Test tasks. By default 200 to 1,000, by what they cost.")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("-o", dest="options", action="append", default=[], metavar="KEY=VALUE", help="As for `train`.")
    given = parser.parse_args()
    prefix = given.prefix or ("small" if given.small else "no-flags")
    rows = []
    with Store() as store:
        for env in given.envs or [env for env in TASKS if not (given.small and env in NOT_SMALL)]:
            tasks = given.n or TASKS.get(env, 200)
            options = layered(small_config(env) if given.small else {}, assignments(given.options, "-o"))
            rows.append(measure(store, env, f"{prefix}-{env}", tasks, given.split, options))
            print(report(rows[-1:]), file=sys.stderr, flush=True)
    print(report(rows))
