"""Accuracy on answerable questions of the test inboxes, by kind and by inbox, at the settings that `train` uses.

python benchmarks/email_search.py MODEL... [--difficulty medium] [--split val] [-n QUESTIONS]
"""

import argparse
from collections import defaultdict

import envhub
from envhub.evaluation.results import episodes_of
from envhub.statistics import paired_difference
from envhub.store.database import Store


def tally(played, group_of):
    groups = defaultdict(list)
    for one in played:
        groups[group_of(one.task)].append(one.metrics["accuracy"])
    return ", ".join(f"{name} {sum(right):.0f}/{len(right)}" for name, right in sorted(groups.items()))


def report(models, difficulty, split, questions):
    settings = envhub.make("email-search").recommended["env"] | {"unanswerable": 0, "difficulty": difficulty}
    tasks = {task.id: task for task in envhub.make("email-search", **settings).tasks()}
    accuracy = {}
    for model in ("first-hit", *models):
        [result] = envhub.evaluate("email-search", model, env=settings, split=split, n=questions).results
        with Store() as store:
            played = [one.trajectory for one in episodes_of(store, result.id)]
        accuracy[result.model] = [one.metrics["accuracy"] for one in played]
        low, high = result.scores.success_ci95
        figures = ", ".join(
            f"{name} {result.metrics[name]:.2f}" for name in ("wrong", "abstained", "malformed", "turns")
        )
        print(f"{result.model} on {result.exam.name}, result {result.id}")
        print(f"  accuracy {result.metrics['accuracy']:.2f} ({low:.2f} to {high:.2f}), {figures}")
        print(f"  {tally(played, lambda task: tasks[task].kind)}")
        print(f"  {tally(played, lambda task: tasks[task].inbox)}")
        for other in list(accuracy)[:-1]:
            lead = paired_difference(accuracy[result.model], accuracy[other], (0, 1))
            print(f"  against {other}: {lead.mean:+.2f} ({lead.ci95[0]:+.2f} to {lead.ci95[1]:+.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--difficulty", default="easy")
    parser.add_argument("--split", default="test")
    parser.add_argument("-n", type=int, default=300)
    given = parser.parse_args()
    report(given.models, given.difficulty, given.split, given.n)
