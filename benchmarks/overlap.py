"""Steps an hour with and without overlap, when tools wait as long as a step computes: python benchmarks/overlap.py"""

import os
import statistics
import tempfile
import time

import envhub
from envhub.store.database import Store
from envhub.store.runs import RunLog
from envhub_trainer import train

SETTINGS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "groups": 2, "group_size": 4, "max_tokens": 6}
SETTINGS |= {"eval_tasks": 1, "spare_groups": 0, "progress": False}
STEPS = 12


class Slow(envhub.Env):
    """Two turns with a wait between them. The reward is noise, so every group is trained on, in both modes."""

    class Config(envhub.Config):
        wait: float = 0.0

    def start(self, task):
        return f"Ticket {self.np_random.integers(1000)}: name a fruit."

    def respond(self, message):
        if self.turns == 1:
            time.sleep(self.config.wait * (self.task.split == "train"))
            return envhub.Step("Another one.")
        return envhub.Step(rewards={"noise": int.from_bytes(os.urandom(2)) / 65535}, done=True)


def steps_of(wait: float, lag: int, steps: int) -> list[dict]:
    result = train(Slow, env={"wait": wait}, max_lag=lag, steps=steps, **SETTINGS)
    with Store() as store:
        return list(RunLog(store, result.run).steps().values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ENVHUB_HOME"] = folder
        compute = statistics.median(step["seconds"] for step in steps_of(0, 0, 5))
        print(f"A step computes for {compute:.1f} s, so each episode's tool waits that long.")
        rates = []
        for lag in (0, 1, 2):
            steps = steps_of(compute, lag, STEPS)
            rates.append(3600 * STEPS / sum(step["seconds"] for step in steps))
            trained, stale = (sum(step[name] for step in steps) for name in ("trained_groups", "stale_groups"))
            figures = f"{rates[-1]:.0f} steps an hour ({rates[-1] / rates[0]:.2f} times)"
            print(f"max_lag {lag}: {figures}, {trained} groups trained, {stale} stale", flush=True)
