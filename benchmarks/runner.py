"""Scripted tic-tac-toe steps a second, through the runner and into the store: python benchmarks/runner.py"""

import os
import statistics
import tempfile
import time

import envhub

EPISODES, REPEATS = 10_000, 5


def main():
    rates = []
    with tempfile.TemporaryDirectory() as home:
        os.environ["ENVHUB_HOME"] = home
        for seed in range(REPEATS):
            started = time.perf_counter()
            [result] = envhub.evaluate("tic-tac-toe", "random", n=EPISODES, seed=seed, progress=False).results
            rates.append(result.scores.turns * result.scores.episodes / (time.perf_counter() - started))
    print(f"median {statistics.median(rates):,.0f} steps/s, from {min(rates):,.0f} to {max(rates):,.0f}")


if __name__ == "__main__":
    main()
