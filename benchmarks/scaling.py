"""How a step's cost grows with group size, turns and batch: python benchmarks/scaling.py

Each size runs in a new process, with the default settings. It takes two steps, and the second is reported.
"""

from versus.sides import Job, envhub_side, started
from versus.workloads import MODEL, WORKLOADS, Workload, Writing

SHARED = WORKLOADS["shared-prompt"]
SIZES = {
    **{f"4 groups of {size}": (SHARED, 4, size) for size in (4, 8, 16, 64)},
    "40 groups of 8": (SHARED, 40, 8),
    **{f"{turns} turns, 1 group of 8": (Workload(Writing, {"turns": turns}, 4), 1, 8) for turns in (2, 5, 20)},
}

if __name__ == "__main__":
    print("| Step | Flat tokens | Tree tokens | Seconds | ms a tree token | Peak GB |")
    print("| --- " * 6 + "|")
    for name, (workload, groups, size) in SIZES.items():
        with started(envhub_side, Job(workload, MODEL, 2, groups, size)) as step:
            _, one = step(), step()
        row = [f"{one['flat_tokens']:,}", f"{one['tree_tokens']:,}", f"{one['seconds']:.1f}"]
        row += [f"{1000 * one['seconds'] / one['tree_tokens']:.1f}", f"{one['peak_memory_mb'] / 1000:.1f}"]
        print(f"| {name} | {' | '.join(row)} |", flush=True)
