"""Laying a trail of true clues, backwards from the answers. It is enough to find them, and may be more than that."""

from collections.abc import Callable, Sequence
from functools import partial

from envhub_temporal_clue.clues import At, Beside, Clue, Company, Either, Holds, If, Moved, Murder, MurderBefore, Not
from envhub_temporal_clue.dice import Dice
from envhub_temporal_clue.night import Night, Spot
from envhub_temporal_clue.scene import VICTIM, Scene

_MOST_ROOMS_RULED_OUT = 2


def lay_trail(scene: Scene, night: Night, asked: Sequence[Spot], depth: int, dice: Dice) -> list[Clue]:
    """Clues that settle the murder and the `asked` spots, through chains of up to `depth` other facts."""
    trail = _Trail(scene, night, dice)
    murder = night.murder
    trail.place(Spot(VICTIM, murder["time"]), depth)
    for aspect, names in (("suspect", scene.suspects), ("motive", scene.motives)):
        # Alibis for the rest, half of the time, or the answer would be whoever the clues mention.
        alibis = dice.flip()
        for name in names:
            if (name != murder[aspect]) == alibis:
                trail.place(Spot(name, murder["time"]), depth)
    for weapon in scene.weapons:
        if night.rooms[Spot(weapon, murder["time"])] != murder["room"]:
            trail.place(Spot(weapon, murder["time"]), depth)
        elif weapon != murder["weapon"]:
            trail.state(Not(Murder("weapon", weapon)), depth)
    for fact in _timing(scene, night, dice):
        trail.state(fact, depth)
    for spot in asked:
        trail.place(spot, depth)
    return list(dict.fromkeys(trail.clues))


def _timing(scene: Scene, night: Night, dice: Dice) -> list[Clue]:
    """Facts that rule out every time but the murder's."""
    facts: list[Clue] = []
    times, index = scene.times, scene.times.index(night.murder["time"])
    victim = [night.rooms[Spot(VICTIM, time)] for time in times]
    first = max((one for one in range(1, index + 1) if victim[one] != victim[one - 1]), default=0)
    if first:
        direction = next(way for way, room in scene.exits(victim[first - 1]).items() if room == victim[first])
        facts.append(Moved(Spot(VICTIM, times[first]), direction))
    end = dice.pick(range(index + 1, len(times) + 1))
    if end < len(times):
        facts.append(MurderBefore(times[end]))
    for time in times[first:index] + times[index + 1 : end]:
        count = sum(night.rooms[Spot(name, time)] == night.rooms[Spot(VICTIM, time)] for name in scene.suspects)
        facts.append(Not(Murder("time", time)) if count == 1 else Company(time, count))
    return facts


class _Trail:
    def __init__(self, scene: Scene, night: Night, dice: Dice) -> None:
        self.scene, self.night, self.dice = scene, night, dice
        self.clues: list[Clue] = []
        self._placed: set[Spot] = set()
        self._under_way: set[Spot] = set()
        """Nothing may hang on these, or the reasoning would go in a circle."""

    def place(self, spot: Spot, depth: int) -> None:
        """Add clues that settle the spot's room."""
        if spot in self._placed:
            return
        self._under_way.add(spot)
        fact = At(spot, self.night.rooms[spot])
        ways: list[Callable[[], None]] = [partial(self.state, fact, depth)]
        if depth:
            kinds = (self._neighbours(spot), self._moves(spot), self._holder(spot))
            ways += [partial(self._hang, *self.dice.pick(links), depth) for links in kinds if links]
            if len(self.scene.rooms) - 1 <= _MOST_ROOMS_RULED_OUT:
                ways.append(partial(self.clues.extend, map(Not, self._falsehoods(spot))))
        self.dice.pick(ways)()
        self._under_way.remove(spot)
        self._placed.add(spot)

    def state(self, fact: Clue, depth: int) -> None:
        """Add the fact, perhaps inside an `or` or an `if` that another spot's room unlocks."""
        keys = [spot for spot in self.night.rooms if spot not in self._under_way]
        if not depth or not keys or self.dice.flip():
            self.clues.append(fact)
            return
        key = self.dice.pick(keys)
        if self.dice.flip():
            self._hang(If(At(key, self.night.rooms[key]), fact), key, depth)
        else:
            self._hang(Either(*self.dice.shuffled([fact, self.dice.pick(self._falsehoods(key))])), key, depth)

    def _hang(self, clue: Clue, anchor: Spot, depth: int) -> None:
        self.clues.append(clue)
        self.place(anchor, depth - 1)

    def _falsehoods(self, spot: Spot) -> list[At]:
        return [At(spot, room) for room in self.scene.rooms if room != self.night.rooms[spot]]

    def _direction(self, start: Spot, end: Spot) -> str | None:
        exits = self.scene.exits(self.night.rooms[start])
        return next((way for way, room in exits.items() if room == self.night.rooms[end]), None)

    def _neighbours(self, spot: Spot) -> list[tuple[Clue, Spot]]:
        others = (Spot(thing, spot.time) for thing in self.scene.things)
        return [
            (Beside(spot, direction, other), other)
            for other in others
            if other not in self._under_way and (direction := self._direction(other, spot))
        ]

    def _moves(self, spot: Spot) -> list[tuple[Clue, Spot]]:
        index = self.scene.times.index(spot.time)
        links: list[tuple[Clue, Spot]] = []
        for other_index, time in enumerate(self.scene.times):
            other = Spot(spot.thing, time)
            start, end = (other, spot) if other_index < index else (spot, other)
            if abs(other_index - index) == 1 and other not in self._under_way and (way := self._direction(start, end)):
                links.append((Moved(end, way), other))
        return links

    def _holder(self, spot: Spot) -> list[tuple[Clue, Spot]]:
        """A motive is wherever its holder is, and the other way round."""
        return [
            (Holds(suspect, motive), other)
            for motive, suspect in self.night.holders.items()
            for thing, other in ((motive, Spot(suspect, spot.time)), (suspect, Spot(motive, spot.time)))
            if thing == spot.thing and other not in self._under_way
        ]
