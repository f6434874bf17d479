"""Well-formed moves for each game, without their brackets. They need not all be legal."""

import re
from collections.abc import Callable, Iterable
from itertools import combinations, pairwise, product
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeAlias

import numpy as np

Candidates: TypeAlias = Callable[[Any, str, np.random.Generator], list[str]]
"""Takes the library's game, the board as the player to move last saw it, and a generator."""

_SAMPLES = 32
"""How many are drawn where there are too many to list."""


def fixed(*choices: str) -> Candidates:
    return lambda game, board, rng: list(choices)


def numbers(form: str, *ranges: Iterable[object]) -> Candidates:
    return fixed(*_every(form, *ranges))


def cells(form: str, grid: str) -> Candidates:
    return lambda game, board, rng: [form.format(*cell) for cell in _cells(game.state.game_state[grid])]


def listed(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    """Those that the game itself shows."""
    return re.findall(r"\[([^\[\]]+)\]", re.split(r"(?i)(?:available|valid) moves:", board)[-1])


def steps(form: str, reach: int, top_first: bool = False) -> Candidates:
    """Any piece's straight and diagonal moves of up to `reach` squares, in chess notation."""

    def candidates(game: Any, board: str, rng: np.random.Generator) -> list[str]:
        ranks = game.state.game_state["board"][:: -1 if top_first else 1]
        squares = {(rank, file): f"{ascii_lowercase[file]}{rank + 1}" for rank, file in _cells(ranks)}
        return [
            form.format(name, squares[target])
            for (rank, file), name in squares.items()
            if ranks[rank][file]
            for up, across, far in product((-1, 0, 1), (-1, 0, 1), range(1, reach + 1))
            if (up or across) and (target := (rank + up * far, file + across * far)) in squares
        ]

    return candidates


def _every(form: str, *ranges: Iterable[object]) -> list[str]:
    return [form.format(*values) for values in product(*ranges)]


def _cells(grid: Any) -> list[tuple[int, int]]:
    return list(product(range(len(grid)), range(len(grid[0]))))


def battleship(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("{}{}", ascii_uppercase[: game.grid_size], range(game.grid_size))


def chopsticks(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("attack {} {}", range(2), range(2)) + _every("split {} {}", range(5), range(5))


def colonel_blotto(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    cuts = sorted(rng.integers(game.num_total_units + 1, size=game.num_fields - 1))
    shares = (high - low for low, high in pairwise([0, *cuts, game.num_total_units]))
    return [" ".join(f"{field}{share}" for field, share in zip(ascii_uppercase, shares, strict=False))]


def connect_four(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("col {}", range(game.num_cols))


def countdown(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("{} {} {}", range(len(game.numbers)), range(len(game.numbers)), "+-*/")


def crosswords(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    grid = game.state.game_state["board"]
    return _every("{} {}", [f"{r} {c}" for r, c in _cells(grid) if grid[r][c] == "_"], ascii_uppercase)


def cryptarithm(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("{} {}", sorted(game.letters), range(10))


def golf(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return [
        "draw",
        "take",
        "discard",
        *_every("swap {} {}", range(1, game.num_rows + 1), range(1, game.num_columns + 1)),
    ]


def guess_the_number(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return list(map(str, rng.integers(game.min_number, game.max_number + 1, size=8 * _SAMPLES)))


def liars_dice(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    """A call, or a small raise."""
    quantity = game.state.game_state["current_bid"]["quantity"]
    return [*["Call"] * 4, *_every("Bid: {}, {}", range(max(quantity, 1), quantity + 2), range(1, 7))]


def logic_puzzle(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    pairs = [f"{row} {column}" for grid in game.game_board.values() for row in grid for column in grid[row]]
    return _every("{} {}", pairs, "XO")


def mastermind(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    state = game.state.game_state
    draws = (
        rng.choice(state["num_numbers"], state["code_length"], state["duplicate_numbers"]) for _ in range(_SAMPLES)
    )
    return [" ".join(map(str, draw + 1)) for draw in draws]


def memory(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    state = game.state.game_state
    hidden = [f"{r} {c}" for r, c in _cells(state["board"]) if (r, c) not in state["matched_positions"]]
    return [" ".join(pair) for pair in combinations(hidden, 2)]


def minesweeper(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return [f"{r} {c}" for r, c in _cells(game.revealed) if not game.revealed[r][c]]


def nim(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return [f"{pile} {take}" for pile, size in enumerate(game.state.game_state["piles"]) for take in range(1, size + 1)]


def othello(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return [f"{r}, {c}" for r, c in game.state.game_state["valid_moves"]] or ["0, 0"]


def rush_hour(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("{}{}", game.state.game_state["vehicles"], "+-")


def santorini(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return listed(game, game.state.game_state["valid_moves"], rng)


def slitherlink(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("{} {} {}", "hv", range(game.R + 1), range(game.C + 1))


def sudoku(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    grid = game.state.game_state["board"]
    return _every("{} {}", [f"{r + 1} {c + 1}" for r, c in _cells(grid) if not grid[r][c]], range(1, 10))


def three_card_monte(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return _every("{}", range(game.num_cups))


def two_thirds(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    return [f"{guess:.1f}" for guess in rng.uniform(game.min_guess, game.max_guess, _SAMPLES)]


def ultimatum(game: Any, board: str, rng: np.random.Generator) -> list[str]:
    state = game.state.game_state
    return _every("Offer: ${}", range(state["pool"] + 1)) if state["phase"] == "offering" else ["Accept", "Reject"]
