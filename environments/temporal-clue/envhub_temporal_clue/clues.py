"""The things that a clue can say, and that a question can ask."""

from dataclasses import dataclass
from typing import TypeAlias

from envhub_temporal_clue.night import Spot


@dataclass(frozen=True)
class At:
    spot: Spot
    room: str


@dataclass(frozen=True)
class Beside:
    """At one time, `spot` is one room from `other` in this direction, or in the `same` one."""

    spot: Spot
    direction: str
    other: Spot


@dataclass(frozen=True)
class Moved:
    """Since the time before, it went one room in this direction, or stayed in the `same` one."""

    spot: Spot
    direction: str


@dataclass(frozen=True)
class Company:
    """How many suspects were in the victim's room."""

    time: str
    count: int


@dataclass(frozen=True)
class Holds:
    suspect: str
    motive: str


@dataclass(frozen=True)
class Murder:
    """The murder's `weapon` or `time` is this one."""

    aspect: str
    value: str


@dataclass(frozen=True)
class MurderBefore:
    time: str


@dataclass(frozen=True)
class Not:
    fact: At | Murder


@dataclass(frozen=True)
class Either:
    """One of them holds, or both."""

    first: "Clue"
    second: "Clue"


@dataclass(frozen=True)
class If:
    condition: At
    consequence: "Clue"


Clue: TypeAlias = At | Beside | Moved | Company | Holds | Murder | MurderBefore | Not | Either | If
Question: TypeAlias = str | Spot
"""An aspect of the murder, or a spot whose room is wanted."""
