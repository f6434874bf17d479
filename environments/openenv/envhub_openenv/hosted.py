"""An environment that `envhub host` serves, which plays as it would locally."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import TypeAdapter

import envhub
from envhub_openenv.sessions import RemoteEnv, Servers

FORMAT = 1
_TRAJECTORIES = TypeAdapter(list[envhub.Trajectory])
_ATTRIBUTES = ("min_reward", "max_reward", "max_turns", "success_metric", "replay", "recommended")


class Hosted(RemoteEnv):
    """It has no settings. They are given to `envhub host`."""

    declared: ClassVar[dict[str, Any]]

    def tasks(self) -> list[dict[str, Any]] | None:
        listed: list[dict[str, Any]] | None = self.declared["tasks"]
        return listed

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[envhub.Observation, dict[str, Any]]:
        self._seed = int(self.np_random.integers(2**62)) if seed is None else seed
        return super().reset(seed=self._seed, options=options)

    def start(self, task: envhub.Task) -> envhub.Observation:
        first = self._begin({"seed": self._seed, "task": task.id})
        if first.get("metadata", {}).get("stamp") != self.declared["stamp"]:
            self.close()
            raise envhub.InfrastructureError("The host now serves other code, settings or tasks than it did at first.")
        self.max_turns = first["metadata"]["max_turns"]
        return envhub.Observation.model_validate(first["observation"])

    def respond(self, message: envhub.Message) -> envhub.Step:
        return self._step(self._ask("step", {"message": message.model_dump(mode="json")}))

    def cut_short(self, reason: str) -> envhub.Step:
        if self._session is None:  # The host met the turn limit first, and its last step holds the score.
            return envhub.Step()
        return self._step(self._ask("envhub.cut", {"reason": reason}))

    def data_version(self) -> str:
        return str(self.declared["stamp"])

    def labels(self) -> list[str]:
        return list(self.declared["labels"])

    def _step(self, reply: dict[str, Any]) -> envhub.Step:
        facts = reply["metadata"]
        self.max_turns = facts["max_turns"]
        if reply["done"]:
            self.close()
        return envhub.Step(
            observation=envhub.Observation.model_validate(reply["observation"]),
            rewards=facts["rewards"],
            metrics=facts["metrics"],
            done=facts["terminated"],
            explanation=envhub.Explanation(**facts["explanation"]) if "explanation" in facts else None,
        )


def bind(servers: Servers, documents: dict[str, Any]) -> type[Hosted]:
    declared, metadata = documents["envhub"], documents["metadata"]
    if declared.get("format") != FORMAT:
        raise envhub.InputError(
            f"That host speaks format {declared.get('format')}, and this envhub reads {FORMAT}. Upgrade envhub."
        )
    baselines = {name: _player(name) for name in declared["players"]}
    members: dict[str, Any] = {name: baselines.pop(name) for name in ("expert", "random") if name in baselines}
    if declared["scores_groups"]:
        members["score_group"] = _score_group
    members |= {name: declared["attributes"][name] for name in _ATTRIBUTES}
    members |= {"servers": servers, "declared": declared, "baselines": baselines, "__doc__": metadata["description"]}
    # A host may tune training, but never choose a model, a file or an address on this machine.
    members["recommended"] = _without_text(members["recommended"])
    return type(metadata["name"], (Hosted,), members)


def _without_text(advice: dict[str, Any]) -> dict[str, Any]:
    """Keep numbers, switches and the few settings whose text is one of a fixed set."""
    return {
        key: _without_text(value) if isinstance(value, dict) else value
        for key, value in advice.items()
        if isinstance(value, dict | int | float) or key in ("credit", "warm_start", "loss")
    }


def _player(name: str) -> Callable[[Hosted, np.random.Generator], envhub.Message]:
    def play(self: Hosted, rng: np.random.Generator) -> envhub.Message:
        reply = self._ask("envhub.player", {"name": name, "state": rng.bit_generator.state})
        rng.bit_generator.state = reply["state"]
        return envhub.Message.model_validate(reply["message"])

    return play


def _score_group(self: Hosted, trajectories: Sequence[envhub.Trajectory]) -> list[float]:
    without_tokens: Any = {"__all__": {"calls": {"__all__": {"tokens", "provider_fields"}}}}
    group = _TRAJECTORIES.dump_python(list(trajectories), mode="json", exclude=without_tokens)
    return list(self._ask("envhub.score_group", {"trajectories": group})["scores"])
