"""Run `envhub.check` on every reasoning-gym task or TextArena game: python benchmarks/bridges.py BRIDGE [NAME ...]

It prints a line for each, and then the counts. It exits with 1 if one that is not refused fails.
"""

import argparse
import sys
from collections import defaultdict

import envhub

SETTINGS = {"reasoning-gym": "task", "textarena": "game"}


def verdict(bridge, name, tasks):
    report = envhub.check(bridge, {SETTINGS[bridge]: name}, tasks=tasks)
    if not report.passed:
        return "failed", "; ".join(f"{finding.rule}: {finding.problem}" for finding in report.failures)
    return "works", next(finding.problem for finding in report.findings if finding.rule == "expert")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bridge", choices=SETTINGS)
    parser.add_argument("names", nargs="*", help="only these")
    parser.add_argument("-n", type=int, default=8, help="episodes for each rule")
    arguments = parser.parse_intermixed_args()
    with envhub.make(arguments.bridge) as env:
        refusals = env.refusals
    outcomes = defaultdict(list)
    for name in arguments.names or refusals:
        reason = refusals.get(name)
        status, detail = ("refused", reason) if reason else verdict(arguments.bridge, name, arguments.n)
        outcomes[status].append(name)
        print(f"{status:8}{name:38}{detail}", flush=True)
    print(", ".join(f"{len(outcomes[status])} {status}" for status in ("works", "refused", "failed")))
    if arguments.bridge == "textarena":
        games = {status: {name.partition("-v")[0] for name in names} for status, names in outcomes.items()}
        print(f"Variants aside, {len(games['works'] - games['failed'])} of {len(set().union(*games.values()))} work")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
