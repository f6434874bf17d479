"""A verifiers package as an agent, whose requests to its model are the observations."""

import hashlib
import importlib
import math
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

import envhub
from envhub_verifiers import prime, relay
from envhub_verifiers.package import Outcome, Package
from envhub_verifiers.players import bracketed_options
from envhub_verifiers.settings import Settings

_loading = threading.Lock()
_loaded: dict[tuple[str, str], Package] = {}


def _rewards(answer: Outcome) -> dict[str, float]:
    return answer.rewards


def _metrics(answer: Outcome) -> dict[str, float]:
    return {name: value for name, value in answer.metrics.items() if math.isfinite(value)}


class Verifiers(envhub.AgentEnv):
    Config = Settings

    config: Settings
    module: ClassVar[ModuleType]
    replay = "none"  # Nothing tells whether a package calls live services or draws unseeded numbers.
    failures = ()  # The package scores a bad reply itself, so whatever it raises is an error.
    rewards = (_rewards,)
    metrics = (_metrics,)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.min_reward, self.max_reward = self.config.min_reward, self.config.max_reward
        self.max_turns = self.config.max_turns
        self._package = _load(self.module, self.config)

    def tasks(self) -> list[envhub.Task]:
        return self._package.tasks

    async def agent(self, task: envhub.Task, client: Any) -> Outcome:
        return await self._package.play(task, client, int(self.np_random.integers(2**62)))

    def random(self, rng: np.random.Generator) -> str:
        options = bracketed_options(self.observation.messages[-1].text)
        return str(rng.choice(options) if options else rng.integers(100))

    def labels(self) -> list[str]:
        return self._package.labels

    def data_version(self) -> str:
        file = Path(str(self.module.__file__))
        sources = sorted(file.parent.rglob("*.py")) if hasattr(self.module, "__path__") else [file]
        code = hashlib.sha256(b"\0".join(source.read_bytes().replace(b"\r\n", b"\n") for source in sources))
        return f"verifiers {version('verifiers')}, code {code.hexdigest()[:16]}"


def bind(name: str) -> type[Verifiers]:
    prime.turn_off(relay.url("off"))  # First, since a package's default settings are made as it is imported.
    module = importlib.import_module(name.replace("-", "_"))
    return type(name, (Verifiers,), {"module": module, "__doc__": module.__doc__ or f"The verifiers package {name}"})


def _load(module: ModuleType, settings: Settings) -> Package:
    key = module.__name__, settings.model_dump_json()
    with _loading:
        if key not in _loaded:
            with _seeded():
                _loaded[key] = _read(module, settings)
        return _loaded[key]


def _read(module: ModuleType, settings: Settings) -> Package:
    if not hasattr(module, "load_environment"):
        from envhub_verifiers.tasksets import TasksetPackage

        return TasksetPackage(module.__name__, settings)
    if not (found := version("verifiers")).startswith("0.3."):
        raise envhub.InputError(f"{module.__name__} has load_environment, which needs verifiers 0.3.1, not {found}.")
    from envhub_verifiers.legacy import LegacyPackage

    return LegacyPackage(module, settings)


@contextmanager
def _seeded() -> Iterator[None]:
    """Some packages draw their tasks from the global generator, and a resumed run must get the same ones."""
    before = random.getstate()
    random.seed(0)
    try:
        yield
    finally:
        random.setstate(before)
