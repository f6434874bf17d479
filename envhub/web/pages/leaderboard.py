"""The leaderboard, its downloads, and one result."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from envhub.evaluation import tables
from envhub.evaluation.leaderboard import Board, compare, overview
from envhub.evaluation.records import Result
from envhub.web.charts.axes import Axis
from envhub.web.charts.tradeoffs import Tradeoff, reward_axis, tradeoffs
from envhub.web.pages.requests import NotFound
from envhub.web.rendering import Page

MAX_METRIC_COLUMNS = 4

DOWNLOADS: dict[str, tuple[str, Callable[[Sequence[Board]], str]]] = {
    "leaderboard.md": ("text/markdown", lambda boards: tables.as_markdown(tables.tables(boards, with_overview=True))),
    "leaderboard.csv": ("text/csv", tables.as_csv),
    "leaderboard.json": ("application/json", lambda boards: json.dumps(tables.as_json(boards), indent=2) + "\n"),
}


@dataclass(frozen=True)
class BoardView:
    board: Board
    metrics: list[str]
    """Those that get a column. A result's own page has them all."""
    axis: Axis
    charts: list[Tradeoff]


def board_view(board: Board) -> BoardView:
    names = {name for row in board.rows for name in row.result.metrics}
    metrics = sorted(names, key=lambda name: (name != board.exam.success_metric, name))[:MAX_METRIC_COLUMNS]
    return BoardView(board, metrics, reward_axis(board), tradeoffs(board))


def leaderboard_page(boards: Sequence[Board], env: str | None = None) -> Page:
    """One environment's boards, or all of them with the view across."""
    envs = list(dict.fromkeys(board.exam.env for board in boards))
    if env is not None and env not in envs:
        raise NotFound(f"There is no result on {env[:120]!r}. `envhub eval` makes one.")
    views = [board_view(board) for board in boards if env in (None, board.exam.env)]
    across = overview(boards if env is None else ())
    facts = {"env": env, "envs": envs, "views": views, "overview": across}
    return Page("leaderboard", facts | {"only_references": all(view.board.only_references for view in views)})


def result_page(result: Result, board: Board) -> Page:
    """`board` is that of its test. It has no row there if a later attempt took its place."""
    row = next((row for row in board.rows if row.result.id == result.id), None)
    others = [other for other in board.rows if other.rank and other is not row]
    pairs = [(other, pair) for other in others if (pair := compare(result, other.result))]
    return Page("result", {"result": result, "board": board, "row": row, "pairs": pairs})
