"""SmolLM2-135M on SNIPS and Banking77: python benchmarks/public_data.py [snips] [banking77]

It trains with what each environment recommends, and scores the model after imitation and after RL on the whole
published test set, and the base and a larger model, both prompted, on 200 of its rows.
Run it again to resume: nothing is done twice.
To tune, give `--split val`, a `--tag` for the attempt, and settings such as `-o warm_start_epochs=3`.
"""

import argparse
import json
import os
from pathlib import Path

import envhub
from envhub.cli.options import assignments
from envhub.evaluation.results import episodes_of, find_result
from envhub.statistics import paired_difference
from envhub.store.database import Store
from envhub.store.runs import RunLog, list_runs
from envhub_trainer import train

DATA = Path(os.environ.get("ENVHUB_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
SETS = {
    "snips": ("voice-commands", {"folder": str(DATA / "snips")} if (DATA / "snips").is_dir() else {}),
    "banking77": (str(DATA / "banking77" / "train.csv"), {"test": str(DATA / "banking77" / "test.csv")}),
}
STAGES = ("imitation", "rl", "base", "prompted")
ALL, PROMPTED_ROWS = 1_000_000, 200


def trained(store, name, run, steps, given):
    """Take a run up to `steps`, of which the first is the imitation. Return its checkpoint there."""
    source, settings = SETS[name]
    begun = run in (one.name for one in list_runs(store))
    if max(RunLog(store, run).held_out() if begun else (), default=0) < steps:
        options = {"compact": True, "warm_start": True, "model": given.model} | assignments(given.option, "-o")
        steps = train(source, env=settings, run=run, resume=begun, steps=steps, **options).steps
    return f"run:{run}@{steps}"


def scored(store, name, model, rows, split):
    """Evaluate, unless an earlier call finished doing so."""
    source, settings = SETS[name]
    file, key = envhub.data_folder("public-data") / "results.json", f"{name} {model} {rows} {split}"
    if key not in (done := json.loads(file.read_text()) if file.exists() else {}):
        [result] = envhub.evaluate(source, model, env=settings, n=rows, split=split).results
        if not result.scores.complete:
            raise SystemExit(f"Too many episodes of {model} failed. Run this again.")
        done = (json.loads(file.read_text()) if file.exists() else {}) | {key: result.id}
        file.write_text(json.dumps(done, indent=1))
    return find_result(store, done[key])


def describe(stage, result):
    low, high = result.scores.success_ci95
    read, written = result.request_tokens
    return (
        f"| {stage}: {result.label} | {result.exam.tasks:,} | {result.metrics['exact']:.3f} ({low:.3f} to {high:.3f}) "
        f"| {result.latency:.2f} s | {read:.0f} + {written:.0f} |"
    )


def paired(store, first, second):
    """Compare `exact` on the rows that both played."""
    ours, theirs = (
        {one.trajectory.task: one.trajectory.metrics.get("exact", 0) for one in episodes_of(store, result.id)}
        for result in (first, second)
    )
    both = sorted(ours.keys() & theirs.keys())
    lead = paired_difference([ours[task] for task in both], [theirs[task] for task in both], (0, 1))
    return f"{lead.mean:+.3f} ({lead.ci95[0]:+.3f} to {lead.ci95[1]:+.3f}) on {len(both):,} rows"


def measure(store, name, given):
    run, results = "-".join(filter(None, (name, given.tag))), {}
    for stage in (stage for stage in STAGES if stage in (given.stage or STAGES)):
        if stage in ("imitation", "rl"):
            model = trained(store, name, run, 1 if stage == "imitation" else 1 + given.steps, given)
        else:
            model = given.model if stage == "base" else given.prompted
        rows = min(given.rows, ALL if stage in ("imitation", "rl") else PROMPTED_ROWS)
        results[stage] = scored(store, name, model, rows, given.split)
        print(describe(stage, results[stage]), flush=True)
    print(f"\n{name}, {given.split}\n| Model | Rows | Exactly right, with its 95% interval | Latency | Tokens |")
    print("| --- | --- | --- | --- | --- |", *(describe(*pair) for pair in results.items()), sep="\n")
    for first, second in (("rl", "imitation"), ("imitation", "prompted"), ("rl", "prompted")):
        if {first, second} <= results.keys():
            print(f"{first} against {second}: {paired(store, results[first], results[second])}")
    if results.keys() & {"imitation", "rl"}:
        first, *later = (step["seconds"] / 60 for _, step in sorted(RunLog(store, run).steps().items()))
        print(f"Minutes of training: {first:.1f} of imitation since it last resumed, and {sum(later):.1f} of RL\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help="snips or banking77. By default both.")
    parser.add_argument("--stage", choices=STAGES, action="append", help="Only these. Score imitation before rl.")
    parser.add_argument("--steps", type=int, default=30, help="Of RL.")
    parser.add_argument("--split", choices=("test", "val"), default="test")
    parser.add_argument("--rows", type=int, default=ALL, help="The most to score on.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompted", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tag", help="Added to the runs' names.")
    parser.add_argument("-o", "--option", action="append", metavar="KEY=VALUE", help="A training setting.")
    given = parser.parse_args()
    if unknown := set(given.sets) - SETS.keys():
        parser.error(f"there is no set {min(unknown)!r}")
    with Store() as store:
        for name in given.sets or SETS:
            measure(store, name, given)
