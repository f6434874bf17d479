"""The problems as tasks, with one tool."""

import random
import re
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

import envhub
from envhub_python_math.problems import KINDS

_PER_KIND = 2000


class PythonMath(envhub.ToolEnv):
    class Config(envhub.Config):
        kind: Literal["mixed", "arithmetic", "counting", "word"] = "mixed"
        """Which problems."""
        digits: int = Field(default=4, ge=1, le=15)
        """The size of the numbers. Half of it is the most words to count in."""

    config: Config
    system = "Use Python, then reply with the number alone."
    tools = (envhub.python_tool(output_chars=500),)
    rewards = (envhub.rewards.Numeric(name="correct"),)
    max_turns = 4
    recommended: ClassVar[dict[str, Any]] = {"max_tokens": 96, "sft": {"batch_size": 4, "learning_rate": 1e-3}}

    def tasks(self) -> list[envhub.Task]:
        by_code = {}
        for kind, make in KINDS.items():
            draws = random.Random(kind)
            for _ in range(_PER_KIND if self.config.kind in (kind, "mixed") else 0):
                problem = make(draws, self.config.digits)
                # Its code is its id, and so decides its split: a rewording of it is never held out.
                fields = {"prompt": problem.question, "answer": problem.answer, "code": problem.code, "kind": kind}
                task = envhub.Task(id=problem.code.replace(" ", ""), **fields)
                by_code[task.id] = task
        return list(by_code.values())

    def expert(self, rng: np.random.Generator) -> envhub.Message:
        return self._run_or_report(self.task.code)

    def random(self, rng: np.random.Generator) -> envhub.Message:
        """Joins the question's numbers with random operators, or with none guesses a small count."""
        numbers = re.findall(r"\d+", self.task.prompt) or [str(rng.integers(1, 5))]
        return self._run_or_report("".join(f"{rng.choice(list('+-*'))}{number}" for number in numbers)[1:])

    def _run_or_report(self, code: str) -> envhub.Message:
        last = self.observation.messages[-1]
        if last.role == "tool":
            return envhub.Message.assistant(last.text)
        return envhub.Message.assistant(tool_calls=[envhub.ToolCall("python", {"code": code})])
