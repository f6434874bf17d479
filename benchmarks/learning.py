"""Tic-tac-toe by RL alone: python benchmarks/learning.py [--seed N]... [--steps N] [--svg FILE]

It goes on from the run with no flags, as `learning-SEED`, and scores that on 1,000 test games. Run it again to resume.
"""

import argparse
from pathlib import Path

import envhub
from envhub.evaluation.results import episodes_of
from envhub.statistics import estimate
from envhub.store.database import Store
from envhub.store.runs import RunLog, list_runs
from envhub.web.charts.axes import linear
from envhub_trainer import train

FIRST_STEPS, STEPS, GAMES = 100, 300, 1000
LATER = {"groups": 20, "natural_step": 0.1, "entropy_floor": 0.7, "eval_every": 25}
"""The first steps are large, and leave the score swinging. These settle it."""
COLOURS = ("#2563eb", "#d97706", "#059669")
LANDMARKS = {0.5: "random legal play", 0.75: "a fixed order", 0.98: "the best possible"}


def trained(store, name, seed, steps):
    for until, more in ((min(FIRST_STEPS, steps), {}), (steps, LATER)):
        begun = name in (run.name for run in list_runs(store))
        if not begun or max(RunLog(store, name).held_out(), default=0) < until:
            train("tic-tac-toe", run=name, resume=begun, seed=seed, steps=until, **more)
    return name


def report(store, name):
    [result] = envhub.evaluate("tic-tac-toe", f"run:{name}", n=GAMES).results
    score = estimate([one.trajectory.metrics["score"] for one in episodes_of(store, result.id)], (0, 1))
    steps = list(RunLog(store, name).steps().values())
    minutes = sum(one["seconds"] for one in steps) / 60
    print(
        f"{name}: score {score.mean:.3f} ({score.ci95[0]:.3f} to {score.ci95[1]:.3f}), illegal "
        f"{result.metrics['illegal']:.3f}, {len(steps)} steps, {minutes:.0f} minutes, "
        f"{sum(one.get('tree_tokens', 0) for one in steps):,} tree tokens",
        flush=True,
    )


def picture(logs):
    """Grey text and no background, so that it reads on a light page and on a dark one."""
    lines = [{step: one.metrics["score"] for step, one in log.held_out().items()} for log in logs]
    x, y = linear([0, *map(max, lines)], intervals=6, whole=True), linear([0, 1], intervals=5)

    def at(step, score):
        return round(40 + 480 * x.share(step), 1), round(200 - 170 * y.share(score), 1)

    def text(place, words, anchor="start", colour="#888"):
        return f'<text x="{place[0]}" y="{place[1] + 4}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    def rule(score, style):
        return f'<path d="M40 {at(0, score)[1]}H520" stroke="#888" {style}/>'

    parts = [
        text((40, 10), "Tic-tac-toe, SmolLM2-135M: greedy score on held-out games"),
        text((280, 232), "step", "middle"),
    ]
    for score, label in y.ticks.items():
        parts += [rule(score, 'opacity=".2"'), text((33, at(0, score)[1]), label, "end")]
    parts += [text((at(step, 0)[0], 214), label, "middle") for step, label in x.ticks.items()]
    for score, label in LANDMARKS.items():
        parts += [rule(score, 'stroke-dasharray="3 4"'), text((527, at(0, score)[1]), label)]
    by_last_score = sorted(zip(logs, lines, COLOURS, strict=False), key=lambda one: -one[1][max(one[1])])
    for place, (log, line, colour) in enumerate(by_last_score):
        points = " ".join("{},{}".format(*at(*point)) for point in line.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text((527, 150 + 16 * place), log.name.replace("learning-", "seed "), colour=colour))
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="650" height="242" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, action="append", help="By default 0.")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--svg", type=Path, help="Where to draw the held-out curves.")
    given = parser.parse_args()
    with Store() as store:
        names = [trained(store, f"learning-{seed}", seed, given.steps) for seed in given.seed or [0]]
        if given.svg:
            given.svg.write_text(picture([RunLog(store, name) for name in names]))
        for name in names:
            report(store, name)
