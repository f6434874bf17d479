"""What really happened."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from envhub_temporal_clue.dice import Dice
from envhub_temporal_clue.scene import VICTIM, Scene


class Spot(NamedTuple):
    """A person, a weapon or a motive's holder, at one time."""

    thing: str
    time: str


@dataclass(frozen=True)
class Night:
    rooms: dict[Spot, str]
    holders: dict[str, str]
    """The suspect who has each motive."""
    murder: dict[str, str]
    """Its `suspect`, `room` and `time`, and its `weapon` and `motive` if the scene has any."""


def draw_night(scene: Scene, dice: Dice) -> Night:
    """Stage the murder, and let everybody walk away from it, forwards and backwards in time."""
    killer, room, time = dice.pick(scene.suspects), dice.pick(scene.rooms), dice.pick(scene.times)
    murder = {"suspect": killer, "room": room, "time": time}
    elsewhere = [other for other in scene.rooms if other != room]
    staged = {VICTIM: room} | {name: room if name == killer else dice.pick(elsewhere) for name in scene.suspects}
    if scene.weapons:
        murder["weapon"] = dice.pick(scene.weapons)
        staged |= {name: room if name == murder["weapon"] else dice.pick(scene.rooms) for name in scene.weapons}

    moments, index = {time: staged}, scene.times.index(time)
    for times, alive in ((scene.times[index::-1], True), (scene.times[index:], False)):
        for known, following in pairwise(times):
            moments[following] = _step(scene, moments[known], alive, dice)

    holders = dict(zip(scene.motives, dice.shuffled(scene.suspects), strict=False))
    if holders:
        murder["motive"] = next(motive for motive, holder in holders.items() if holder == killer)
    rooms = {
        Spot(thing, time): moments[time][holders.get(thing, thing)] for thing in scene.things for time in scene.times
    }
    return Night(rooms, holders, murder)


def _step(scene: Scene, now: dict[str, str], alive: bool, dice: Dice) -> dict[str, str]:
    """The rules of movement read the same backwards, so this serves both directions."""
    walkers = (*scene.suspects, VICTIM) if alive else scene.suspects
    then = now | {name: dice.pick(list(scene.exits(now[name]).values())) for name in walkers}
    for weapon in scene.weapons:
        carriers = [name for name in scene.suspects if now[name] == now[weapon]]
        then[weapon] = then[dice.pick([weapon, *carriers])]
    return then
