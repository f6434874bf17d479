"""A result and all its episodes as one JSON file."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from envhub.errors import InputError, newer_format
from envhub.evaluation.records import Claim, Result, Scores
from envhub.files import read_text, replacing
from envhub.store.episodes import Played
from envhub.store.trajectories import dump_trajectory, load_trajectory
from envhub.validation import validate

KIND, FORMAT = "envhub-result", 1
MAX_FILE_BYTES = 512 << 20

_Count = Annotated[int, Field(ge=0, lt=2**53)]
_Number = Annotated[float, Field(gt=-1e100, lt=1e100)]


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Usage(_Shape):
    input: _Count
    output: _Count
    cached: _Count


class _Call(_Shape):
    observation: dict[str, Any]
    reply: dict[str, Any]
    reward: _Number
    rewards: dict[str, _Number]
    usage: _Usage | None = None
    hit_token_limit: bool
    seconds: _Number = Field(ge=0)


class _Record(_Shape):
    source: str
    request: dict[str, Any]
    response: dict[str, Any]


class _Episode(_Shape):
    group: _Count
    rollout: _Count
    task: str
    seed: _Count
    reward: _Number
    rewards: dict[str, _Number]
    metrics: dict[str, _Number]
    truncated: Literal["turns", "context"] | None
    error: str | None
    records: list[_Record]
    calls: list[_Call]
    final: dict[str, Any] | None


class _Header(Claim):
    fingerprint: str
    scores: Scores


@dataclass(frozen=True)
class Evidence:
    """A result as it is claimed, and the episodes that should bear it out."""

    claim: Claim
    fingerprint: str
    scores: Scores
    episodes: list[Played]


def write(result: Result, episodes: Iterable[Played], path: Path) -> None:
    """One episode to a line. A failure leaves any earlier file whole."""
    header = {"kind": KIND, "format": FORMAT, "fingerprint": result.exam.fingerprint}
    header |= result.model_dump(mode="json", include={*Claim.model_fields, "scores"} - {"path"})
    with replacing(path) as file:
        file.write(json.dumps(header, indent=1).removesuffix("\n}") + ',\n "episodes": [')
        for index, one in enumerate(episodes):
            episode = {"group": one.group, "rollout": one.rollout, **dump_trajectory(one.trajectory)}
            file.write(f"{',' if index else ''}\n{json.dumps(episode)}")
        file.write("\n]}\n")


def read(path: Path) -> Evidence:
    return parse(read_text(path, MAX_FILE_BYTES), path)


def parse(text: str, path: Path) -> Evidence:
    try:
        document = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"{path} is not an exported result, or was cut short: {error}.") from error
    if not isinstance(document, dict) or document.pop("kind", None) != KIND:
        raise InputError(f"{path} is not an exported result. `envhub results export` writes one.")
    found, episodes = document.pop("format", None), document.pop("episodes", None)
    if isinstance(found, int) and found > FORMAT:
        raise newer_format(path, found, FORMAT)
    if found != FORMAT or not isinstance(episodes, list):
        raise InputError(f"{path} lacks its format number or its list of episodes.")
    header = validate(_Header, document, str(path))
    played = [_played(episode, f"{path}, episode {number}") for number, episode in enumerate(episodes, 1)]
    claim = Claim(**{name: getattr(header, name) for name in Claim.model_fields if name != "path"})
    return Evidence(claim, header.fingerprint, header.scores, played)


def _played(saved: Any, where: str) -> Played:
    episode = validate(_Episode, saved, where)
    try:
        return Played(load_trajectory(episode.model_dump()), episode.group, episode.rollout)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{where}: its messages are malformed.") from error
