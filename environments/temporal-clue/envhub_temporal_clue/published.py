"""Puzzles from a file in the published Temporal Clue format: rows of a `prompt` and a `solution`."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import envhub
from envhub_temporal_clue.grading import plain
from envhub_temporal_clue.puzzle import Puzzle

_LIST_ITEM = re.compile(r"^\s?(?:•|\d+\.)\s(.+)$", re.MULTILINE)


def read_tasks(file: Path, split: str | None) -> list[envhub.Task]:
    """With no `split`, a hash of each prompt's words decides, so it survives a change of quotes or spaces."""
    tasks: dict[str, envhub.Task] = {}
    for row in envhub.read_rows(file):
        fields = {name.strip().lower(): value for name, value in row.items()}
        prompt = fields.get("prompt")
        if not isinstance(prompt, str) or not prompt.strip():
            raise envhub.InputError(f"{row.where}: a puzzle needs a `prompt`, as text.")
        prompt = prompt.replace("\r\n", "\n").strip()
        name = hashlib.sha256(plain(prompt).encode()).hexdigest()[:16]
        task = envhub.Task(id=name, prompt=prompt, solution=_solution(fields.get("solution"), row.where), split=split)
        if tasks.setdefault(name, task).solution != task.solution:
            raise envhub.InputError(f"{row.where}: an earlier puzzle has the same prompt and another solution.")
    if not tasks:
        raise envhub.InputError(f"{file} holds no puzzles.")
    return list(tasks.values())


def _solution(value: Any, where: str) -> dict[str, str]:
    if isinstance(value, str):  # A spreadsheet's cell.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    # Parquet gives every row the letters of the longest, filled with nulls.
    given = {key: answer for key, answer in value.items() if answer is not None} if isinstance(value, Mapping) else {}
    if not given:
        raise envhub.InputError(f'{where}: a puzzle needs a `solution`, such as {{"A": "Alice", "B": "hall"}}.')
    solution: dict[str, str] = {}
    for key, answer in given.items():
        letter = key.strip().upper()
        if not re.fullmatch("[A-Z]", letter) or letter in solution:
            raise envhub.InputError(f"{where}: each key of `solution` must be its own letter, and {key!r} is not.")
        if not isinstance(answer, str) or not plain(answer):
            raise envhub.InputError(f"{where}: the answer to {letter} must be text, not {answer!r}.")
        solution[letter] = " ".join(answer.split())
    return dict(sorted(solution.items()))


def as_puzzle(task: envhub.Task) -> Puzzle:
    """A question's options are the prompt's list that holds its answer, or else all of the puzzle's answers."""
    lists = [tuple(map(str.strip, _LIST_ITEM.findall(paragraph))) for paragraph in task.prompt.split("\n\n")]
    lists.append(tuple(task.solution.values()))
    options = {letter: next(one for one in lists if answer in one) for letter, answer in task.solution.items()}
    return Puzzle(task.prompt, dict(task.solution), options)
