"""From a seed to a puzzle."""

import os
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from string import ascii_uppercase

from envhub_temporal_clue.clues import Question
from envhub_temporal_clue.dice import Dice
from envhub_temporal_clue.evidence import lay_trail
from envhub_temporal_clue.night import Spot, draw_night
from envhub_temporal_clue.puzzle import Puzzle
from envhub_temporal_clue.scene import Size, draw_scene
from envhub_temporal_clue.wording import write_prompt

_PUZZLES_KEPT = 4096
_MOST_EXTRA_QUESTIONS = 3

_slots_lock = threading.Lock()
# Hundreds of episodes may start at once, and each solver's model takes memory.
_cores = threading.Semaphore(os.cpu_count() or 1)


def generate(size: Size, split: str, seed: str) -> Puzzle:
    from envhub_temporal_clue.solver import prune  # OR-Tools is slow to import, and a file of puzzles never needs it.

    dice = Dice(seed)
    scene = draw_scene(size, split, dice)
    night = draw_night(scene, dice)
    spots = [Spot(thing, time) for thing in scene.suspects + scene.weapons for time in scene.times]
    asked = dice.shuffled(spots)[: min(size.depth, _MOST_EXTRA_QUESTIONS)]
    answers: dict[Question, str] = {one: night.murder[one] for one, names in scene.options.items() if len(names) > 1}
    answers |= {spot: night.rooms[spot] for spot in asked}
    clues = prune(scene, dice.shuffled(lay_trail(scene, night, asked, size.depth, dice)), answers)
    letters = dict(zip(ascii_uppercase, answers, strict=False))
    return Puzzle(
        prompt=write_prompt(scene, dice.shuffled(clues), list(answers), with_map=size.depth > 0 or size.times > 1),
        solution={letter: answers[one] for letter, one in letters.items()},
        options={letter: scene.options[one if isinstance(one, str) else "room"] for letter, one in letters.items()},
    )


def generate_once(size: Size, split: str, seed: str) -> Puzzle:
    """A group's rollouts start together, on their own threads. One of them generates, and the others wait for it."""
    with _slots_lock:
        lock, puzzle = _slot(size, split, seed)
    with lock, _cores:
        return puzzle()


@lru_cache(maxsize=_PUZZLES_KEPT)
def _slot(size: Size, split: str, seed: str) -> tuple[threading.Lock, Callable[[], Puzzle]]:
    return threading.Lock(), cache(partial(generate, size, split, seed))
