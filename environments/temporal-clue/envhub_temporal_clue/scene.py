"""What a puzzle lays out before its clues: the cast, the house and the hours."""

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

from envhub_temporal_clue.dice import Dice

VICTIM = "the victim"
# Each list is longer than the largest puzzle needs, so that every size has casts for all three splits.
SUSPECTS = (
    *("Alice", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry"),
    *("Jane", "Leo", "Mary", "Nick", "Paul", "Ruth", "Sam", "Tom"),
)
WEAPONS = ("axe", "bottle", "brick", "chain", "club", "dagger", "hammer", "pistol", "poker", "scarf", "spade", "sword")
ROOMS = (
    *("attic", "barn", "bedroom", "cellar", "chapel", "garage", "garden", "gallery", "gym", "hall", "kitchen"),
    *("laundry", "library", "lobby", "nursery", "office", "pantry", "porch", "stable", "study", "tower", "workshop"),
)
MOTIVES = ("debt", "duty", "envy", "fear", "greed", "grief", "love", "pride", "rage", "revenge", "shame", "spite")
TIMES = tuple(f"{hour}:{minute} PM" for hour in range(6, 12) for minute in ("00", "30"))
DIRECTIONS = {"same": (0, 0), "north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}


class Size(NamedTuple):
    suspects: int
    weapons: int
    rooms: int
    times: int
    motives: bool
    depth: int
    """How many other facts a needed fact may hang on, in a chain."""


@dataclass(frozen=True)
class Scene:
    suspects: tuple[str, ...]
    weapons: tuple[str, ...]
    rooms: tuple[str, ...]
    """In reading order, on a grid whose last row may be short."""
    times: tuple[str, ...]
    motives: tuple[str, ...]

    @property
    def things(self) -> tuple[str, ...]:
        """All that a clue can place. A motive stands for the suspect who has it."""
        return (VICTIM, *self.suspects, *self.weapons, *self.motives)

    @property
    def options(self) -> dict[str, tuple[str, ...]]:
        """What each aspect of the murder could be."""
        aspects = ("suspect", "weapon", "room", "time", "motive")
        lists = (self.suspects, self.weapons, self.rooms, self.times, self.motives)
        return {aspect: names for aspect, names in zip(aspects, lists, strict=True) if names}

    @property
    def columns(self) -> int:
        return math.ceil(math.sqrt(len(self.rooms)))

    def exits(self, room: str) -> dict[str, str]:
        """By direction, the rooms at most one step away."""
        row, column = divmod(self.rooms.index(room), self.columns)
        places = {name: (row + down, column + right) for name, (down, right) in DIRECTIONS.items()}
        return {
            name: self.rooms[y * self.columns + x]
            for name, (y, x) in places.items()
            if 0 <= x < self.columns and 0 <= y * self.columns + x < len(self.rooms)
        }

    def before(self, time: str) -> str:
        return self.times[self.times.index(time) - 1]

    @property
    def split(self) -> str:
        """Equal puzzles have equal casts, so a hash of the cast keeps them in one split.

        A hash of the clues would cost ten solved puzzles for each held-out one, and one of the answers would skew them.
        """
        cast = ",".join(sorted(self.suspects + self.weapons + self.rooms))
        return {0: "test", 1: "val"}.get(int.from_bytes(hashlib.sha256(cast.encode()).digest()) % 10, "train")


def draw_scene(size: Size, split: str, dice: Dice) -> Scene:
    def some(names: tuple[str, ...], count: int) -> tuple[str, ...]:
        return tuple(dice.shuffled(names)[:count])

    while True:
        scene = Scene(
            suspects=some(SUSPECTS, size.suspects),
            weapons=some(WEAPONS, size.weapons),
            rooms=some(ROOMS, size.rooms),
            times=TIMES[-size.times :],
            motives=some(MOTIVES, size.suspects if size.motives else 0),
        )
        if scene.split == split:
            return scene
