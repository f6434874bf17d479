"""A run against the best constant answer and random play: python benchmarks/python_math.py run:NAME"""

import sys
from collections import Counter

import envhub

if __name__ == "__main__":
    answers = Counter(task.answer for task in envhub.make("python-math").tasks() or () if task.split == "test")

    def best_constant(observation: envhub.Observation) -> str:
        return str(answers.most_common(1)[0][0])

    done = envhub.evaluate("python-math", [sys.argv[1], best_constant, "random", "expert"], n=100)
    for result in done.results:
        print(f"{result.model}: {result.reward:.2f} ({result.ci95[0]:.2f} to {result.ci95[1]:.2f})")
    for pair in done.comparisons[:2]:
        print(f"{pair.model} - {pair.against}: {pair.difference:+.2f} ({pair.ci95[0]:.2f} to {pair.ci95[1]:.2f})")
