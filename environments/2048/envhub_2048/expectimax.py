"""The expert: the best move, averaged over where the new tiles may come."""

from functools import cache
from itertools import pairwise

from envhub_2048 import rules
from envhub_2048.rules import Board, Row

_WON, _LOST = 1e6, -1e6
_FREE_CELL, _READY_PAIR, _DISORDER, _CLUTTER = 25.0, 30.0, 4.0, 1.0


def best_move(board: Board, target: int) -> str:
    """It looks further ahead on a crowded board, where mistakes cost more and the search is narrower."""
    free = len(rules.free_cells(board))
    depth = 0 if free > 6 else 1 if free > 1 else 2
    values = _move_values(board, target, depth)
    return max(values, key=values.__getitem__)


def _move_values(board: Board, target: int, depth: int) -> dict[str, float]:
    slid = ((move, rules.slide(board, move)[0]) for move in rules.MOVES)
    return {move: _expected(after, target, depth) for move, after in slid if after != board}


def _expected(board: Board, target: int, depth: int) -> float:
    """The value of a board that awaits its new tile."""
    if rules.largest(board) >= target:
        return _WON + 1000 * depth  # Sooner is better.
    if not depth:
        return sum(map(_promise, board + rules.columns(board)))
    cells = rules.free_cells(board)
    return sum(
        chance * max(_move_values(rules.place(board, cell, tile), target, depth - 1).values(), default=_LOST)
        for cell in cells
        for tile, chance in rules.NEW_TILES.items()
    ) / len(cells)


@cache
def _promise(line: Row) -> float:
    """High for a line with room, with equal neighbours, with few large tiles, and with its tiles in order."""
    ranks = [max(tile.bit_length() - 1, 0) for tile in line]
    pairs = sum(first == second for first, second in pairwise(filter(None, ranks)))
    rises = [second**3 - first**3 for first, second in pairwise(ranks)]
    disorder = min(sum(rise for rise in rises if rise > 0), -sum(rise for rise in rises if rise < 0))
    clutter = sum(rank**3 for rank in ranks)
    return _FREE_CELL * line.count(0) + _READY_PAIR * pairs - _DISORDER * disorder - _CLUTTER * clutter
