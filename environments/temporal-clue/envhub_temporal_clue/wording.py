"""A puzzle in words. A rule is stated only if the puzzle has a use for it."""

from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import assert_never

from envhub_temporal_clue import clues as says
from envhub_temporal_clue.clues import Clue, Question
from envhub_temporal_clue.night import Spot
from envhub_temporal_clue.scene import Scene

_ASPECTS = {
    "suspect": "Who was the killer?",
    "weapon": "With which weapon?",
    "room": "In which room?",
    "time": "At what time?",
    "motive": "For which motive?",
}


def write_prompt(scene: Scene, clues: Sequence[Clue], questions: Sequence[Question], with_map: bool) -> str:
    asked = (_ASPECTS[one] if isinstance(one, str) else _where(scene, one) for one in questions)
    lines = [
        " ".join(_rules(scene, clues)),
        *_lists(scene, with_map),
        "Clues:",
        *(f"- {text[0].upper()}{text[1:]}." for text in (_clause(scene, clue) for clue in clues)),
        "Questions:",
        *(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, asked, strict=False)),
        "End with one line for each question: its letter, a full stop and the answer alone.",
    ]
    return "\n".join(lines)


def _rules(scene: Scene, clues: Sequence[Clue]) -> Iterator[str]:
    yield "Solve the murder. When it happened, the killer was the only suspect in the victim's room."
    if scene.weapons:
        yield "The murder weapon was in that room too."
    if len(scene.times) > 1:
        yield "From one time to the next, each person stays put or goes one room north, south, east or west."
        yield "From the murder on, the victim stays in that room, and clues about the victim mean the body."
        if scene.weapons:
            yield "A weapon changes rooms only along with a suspect, who may carry several."
    if scene.motives:
        yield "Each suspect has one motive, and no two have the same."
    if any(isinstance(clue, says.Either) for clue in clues):
        yield 'In a clue, "or" allows both.'


def _lists(scene: Scene, with_map: bool) -> Iterator[str]:
    for title, names in (("Suspects", scene.suspects), ("Weapons", scene.weapons), ("Motives", scene.motives)):
        if names:
            yield f"{title}: {', '.join(names)}"
    if len(scene.times) > 1:
        yield f"Times: {', '.join(scene.times)}"
    if with_map:
        yield "Rooms, with north at the top and west at the left:"
        for start in range(0, len(scene.rooms), scene.columns):
            yield " | ".join(scene.rooms[start : start + scene.columns])
    else:
        yield f"Rooms: {', '.join(scene.rooms)}"


def _clause(scene: Scene, clue: Clue) -> str:
    match clue:
        case says.At() | says.Murder():
            return _fact(scene, clue, "was")
        case says.Not(fact):
            return _fact(scene, fact, "was not")
        case says.Beside(spot, direction, other):
            place = "in the same room as" if direction == "same" else f"one room {direction} of"
            return f"{_name(scene, spot)} was {place} {_name(scene, other)}{_at(scene, spot.time)}"
        case says.Moved(spot, direction):
            move = "stayed put" if direction == "same" else f"went one room {direction}"
            return f"{_name(scene, spot)} {move} between {scene.before(spot.time)} and {spot.time}"
        case says.Company(time, count):
            return f"{f'exactly {count}' if count else 'no'} suspects were in the victim's room at {time}"
        case says.Holds(suspect, motive):
            return f"{suspect}'s motive was {motive}"
        case says.MurderBefore(time):
            return f"the murder was before {time}"
        case says.Either(first, second):
            return f"{_clause(scene, first)}, or {_clause(scene, second)}"
        case says.If(condition, consequence):
            return f"if {_clause(scene, condition)}, then {_clause(scene, consequence)}"
        case _:
            assert_never(clue)


def _fact(scene: Scene, fact: says.At | says.Murder, verb: str) -> str:
    if isinstance(fact, says.At):
        return f"{_name(scene, fact.spot)} {verb} in the {fact.room}{_at(scene, fact.spot.time)}"
    return (
        f"the murder {verb} at {fact.value}" if fact.aspect == "time" else f"the murder weapon {verb} the {fact.value}"
    )


def _where(scene: Scene, spot: Spot) -> str:
    return f"Where was {_name(scene, spot)}{_at(scene, spot.time)}?"


def _name(scene: Scene, spot: Spot) -> str:
    if spot.thing in scene.motives:
        return f"the suspect driven by {spot.thing}"
    return f"the {spot.thing}" if spot.thing in scene.weapons else spot.thing


def _at(scene: Scene, time: str) -> str:
    return f" at {time}" if len(scene.times) > 1 else ""
