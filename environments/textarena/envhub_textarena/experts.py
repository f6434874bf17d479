"""Good play, for the games where a few lines give it. Each returns a move without its brackets."""

import math
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import product
from typing import Any, TypeAlias

import numpy as np

Expert: TypeAlias = Callable[[Any, np.random.Generator], str]
"""Takes the library's game, and a generator."""

_STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def crosswords(game: Any, rng: np.random.Generator) -> str:
    """It reads the solution."""
    state = game.state.game_state
    blanks = ((r, c) for r, row in enumerate(state["board"]) for c, mark in enumerate(row) if mark == "_")
    return next(f"{r} {c} {state['solution'][r][c]}" for r, c in blanks)


def frozen_lake(game: Any, rng: np.random.Generator) -> str:
    """The first step of a shortest path."""
    state = game.state.game_state
    first, queue = {state["player_pos"]: ""}, deque([state["player_pos"]])
    while queue:
        here = queue.popleft()
        for name, (down, across) in _STEPS.items():
            r, c = there = here[0] + down, here[1] + across
            if 0 <= r < game.size and 0 <= c < game.size and there not in first and state["grid"][r][c] != "H":
                first[there] = first[here] or name
                queue.append(there)
    return first[state["goal_pos"]]


def guess_the_number(game: Any, rng: np.random.Generator) -> str:
    hints = game.state.game_state["guess_history"]
    low = max([game.min_number, *(guess + 1 for guess, hint in hints if hint == "higher")])
    high = min([game.max_number, *(guess - 1 for guess, hint in hints if hint == "lower")])
    return str((low + high) // 2)


def hanoi(game: Any, rng: np.random.Generator) -> str:
    """The shortest way on from any position."""
    tower_of = {disk: name for name, disks in game.state.game_state["towers"].items() for disk in disks}
    move, target = "", "C"
    for disk in sorted(tower_of, reverse=True):
        if tower_of[disk] != target:
            move = f"{tower_of[disk]} {target}"
            [target] = set("ABC") - {tower_of[disk], target}
    return move


def mastermind(game: Any, rng: np.random.Generator) -> str:
    """The first code that fits every answer so far."""
    state = game.state.game_state

    def completions(start: list[int]) -> Iterator[list[int]]:
        if not (left := state["code_length"] - len(start)):
            yield start
            return
        for digit in range(1, state["num_numbers"] + 1):
            allowed = state["duplicate_numbers"] or digit not in start
            if allowed and all(_may_fit([*start, digit], left - 1, turn) for turn in state["history"]):
                yield from completions([*start, digit])

    return " ".join(map(str, next(completions([]))))


def _may_fit(start: Sequence[int], left: int, turn: Mapping[str, Any]) -> bool:
    """Whether `left` more digits could bring a code to that turn's pegs."""
    placed = sum(map(operator.eq, start, turn["guess"]))
    shared = (Counter(start) & Counter(turn["guess"])).total()
    return bool(0 <= turn["black"] - placed <= left and 0 <= turn["black"] + turn["white"] - shared <= left)


def nim(game: Any, rng: np.random.Generator) -> str:
    piles = game.state.game_state["piles"]
    excess = reduce(operator.xor, piles)
    winning = [f"{pile} {size - (size ^ excess)}" for pile, size in enumerate(piles) if size ^ excess < size]
    return str(rng.choice(winning or [f"{pile} 1" for pile, size in enumerate(piles) if size]))


def secretary(game: Any, rng: np.random.Generator) -> str:
    """Let the first 37% pass, and then take the first record."""
    seen = game.state.game_state["draws"][: game.state.game_state["current_idx"]]
    return "accept" if len(seen) > round(game.N / math.e) and seen[-1] == max(seen) else "continue"


def sudoku(game: Any, rng: np.random.Generator) -> str:
    """It reads the solution."""
    board = game.state.game_state["board"]
    return next(f"{r + 1} {c + 1} {game.full_grid[r][c]}" for r, c in product(range(9), repeat=2) if not board[r][c])


def three_card_monte(game: Any, rng: np.random.Generator) -> str:
    return str(game.ball_pos)


def tic_tac_toe(game: Any, rng: np.random.Generator) -> str:
    marks = [mark for row in game.state.game_state["board"] for mark in row]
    mover = "OX"[game.state.current_player_id]
    mine = frozenset(cell for cell, mark in enumerate(marks) if mark == mover)
    theirs = frozenset(cell for cell, mark in enumerate(marks) if mark not in ("", mover))
    values = {cell: _value(mine | {cell}, theirs) for cell, mark in enumerate(marks) if not mark}
    return str(rng.choice([cell for cell, value in values.items() if value == max(values.values())]))


@cache
def _value(moved: frozenset[int], waiting: frozenset[int]) -> int:
    """By minimax, for the side that has just moved."""
    if any(moved.issuperset(line) for line in _LINES):
        return 1
    return -max((_value(waiting | {cell}, moved) for cell in set(range(9)) - moved - waiting), default=0)
