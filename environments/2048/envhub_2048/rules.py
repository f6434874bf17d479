"""The game, as pure functions. A board is a tuple of rows, and 0 is a free cell."""

from functools import cache
from typing import TypeAlias

Row: TypeAlias = tuple[int, ...]
Board: TypeAlias = tuple[Row, ...]
Cell: TypeAlias = tuple[int, int]

MOVES = ("left", "right", "up", "down")
NEW_TILES = {2: 0.9, 4: 0.1}
"""With their chances."""


def empty(size: int) -> Board:
    return ((0,) * size,) * size


def free_cells(board: Board) -> list[Cell]:
    return [(y, x) for y, row in enumerate(board) for x, tile in enumerate(row) if not tile]


def place(board: Board, cell: Cell, tile: int) -> Board:
    y, x = cell
    return (*board[:y], (*board[y][:x], tile, *board[y][x + 1 :]), *board[y + 1 :])


def largest(board: Board) -> int:
    return max(map(max, board))


def columns(board: Board) -> Board:
    return tuple(zip(*board, strict=True))


def slide(board: Board, move: str) -> tuple[Board, int]:
    """The board before its new tile comes, and the move's points: the sum of the tiles that its merges made."""
    vertical, backwards = move in ("up", "down"), move in ("right", "down")
    lines, points = zip(*[_packed(line, backwards) for line in (columns(board) if vertical else board)], strict=True)
    return columns(lines) if vertical else lines, sum(points)


def open_moves(board: Board) -> list[str]:
    """Those that change the board. With none, the game is over."""
    return [move for move in MOVES if slide(board, move)[0] != board]


@cache
def _packed(line: Row, backwards: bool) -> tuple[Row, int]:
    step = -1 if backwards else 1
    waiting = [tile for tile in line[::step] if tile]
    packed, points = [], 0
    while waiting:
        tile = waiting.pop(0)
        if waiting and waiting[0] == tile:
            tile += waiting.pop(0)
            points += tile
        packed.append(tile)
    return (*packed, *(0,) * (len(line) - len(packed)))[::step], points
