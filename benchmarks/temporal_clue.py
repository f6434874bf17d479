"""The CPU time that a Temporal Clue puzzle takes to make, at each level. It fails if a medium one takes a second."""

import statistics
import sys
import time

import envhub

PUZZLES = {"tiny": 100, "easy": 100, "medium": 30, "hard": 3}


def main() -> int:
    envhub.make("temporal-clue").reset(seed=0)  # So that importing OR-Tools is not timed.
    slowest = {}
    print("level   puzzles  clues  median s  slowest s")
    for level, count in PUZZLES.items():
        env = envhub.make("temporal-clue", level=level)
        seconds, clues = [], []
        for number in range(count):
            started = time.process_time()
            observation, _ = env.reset(options={"task": f"val-{number}"})
            seconds.append(time.process_time() - started)
            clues.append(observation.messages[-1].text.count("\n- "))
        slowest[level] = max(seconds)
        print(f"{level:8}{count:7}{statistics.mean(clues):7.0f}{statistics.median(seconds):10.3f}{max(seconds):11.3f}")
    return int(slowest["medium"] >= 1)


if __name__ == "__main__":
    sys.exit(main())
