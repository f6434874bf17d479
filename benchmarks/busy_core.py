"""How much slower a `shared-prompt` step is while another program keeps one core busy."""

import statistics
import subprocess
import sys

from versus.sides import Job, envhub_side, started
from versus.workloads import MODEL, WORKLOADS

ROUNDS = 3

if __name__ == "__main__":
    alone, beside = [], []
    with started(envhub_side, Job(WORKLOADS["shared-prompt"], MODEL, 1 + 2 * ROUNDS)) as step:
        step()
        for _ in range(ROUNDS):
            alone.append(step()["seconds"])
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                try:
                    beside.append(step()["seconds"])
                finally:
                    other.kill()
    quiet, busy = statistics.median(alone), statistics.median(beside)
    print(f"A step takes {quiet:.1f} s alone, and {busy:.1f} s beside a busy core: {busy / quiet:.1f} times as long.")
