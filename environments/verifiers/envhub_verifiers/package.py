"""What the bridge asks of a loaded package, whichever API it was written for."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Protocol

import envhub


@dataclass(frozen=True)
class Outcome:
    rewards: dict[str, float]
    metrics: dict[str, float]


class Package(Protocol):
    """One is shared by all episodes with the same settings."""

    tasks: list[envhub.Task]
    labels: list[str]

    async def play(self, task: envhub.Task, client: Any, seed: int) -> Outcome:
        """Run one episode. The model answers through `client`, which is an AsyncOpenAI."""


def task_for(row: int, prompt: Any, contents: Any, split: str | None = None) -> envhub.Task:
    """Stand for the package's task at this place. Equal prompts share a split, and any edit changes the id."""
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True, default=lambda one: type(one).__name__).encode())
    return envhub.Task(row=row, prompt=prompt, contents=digest.hexdigest()[:16], split=split)


def needs_sandbox(name: str, because: str, cure: str = "") -> envhub.InputError:
    return envhub.InputError(f"{name} needs a sandbox service, which this bridge never starts: {because}.{cure}")
