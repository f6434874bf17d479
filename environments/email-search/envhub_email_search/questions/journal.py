"""A file of generated questions that only grows, and beside it the list of the requests that are done."""

import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

import envhub
from envhub_email_search.questions.record import Question
from envhub_email_search.questions.tasks import lottery

FORMAT = 1


class Journal:
    def __init__(self, output: Path) -> None:
        if output.suffix.lower() != ".jsonl":
            raise envhub.InputError(f"Questions are written as JSON lines, so {output} must end in .jsonl.")
        self._output, self._list = output, output.with_name(f"{output.name}.done")
        self._stack = ExitStack()
        self.done: set[str] = set()

    def __enter__(self) -> Self:
        lock = envhub.data_folder("email-search") / f".writing-{lottery(str(self._output.resolve())):.12f}.lock"
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(lock).acquire(timeout=0))
                self._read()
            except OSError as error:
                why = "another process is writing it" if isinstance(error, Timeout) else error.strerror
                raise envhub.InputError(f"Cannot write {self._output}: {why}.") from error
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, batch: str, questions: Sequence[Question], model: str) -> None:
        rows = (one.model_dump(exclude={"split", "aliases", "kind"}) for one in questions)
        with self._output.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(row | {"written_by": model, "batch": batch}) + "\n" for row in rows))
        with self._list.open("a", encoding="utf-8") as file:
            file.write(f"{batch}\n")

    def _read(self) -> None:
        if not self._output.exists():
            self._list.write_text(f"format {FORMAT}\n")
            self._output.touch()
            return
        if not self._list.exists():
            raise envhub.InputError(f"{self._output} exists, and has no {self._list.name} beside it. Name a new file.")
        head, *listed = self._list.read_text(encoding="utf-8-sig", errors="replace").splitlines() or [""]
        if head != f"format {FORMAT}":
            raise envhub.InputError(f"{self._list} is not of format {FORMAT}. Upgrade envhub, or name a new file.")
        data = self._output.read_bytes()
        whole, _, tail = data.rpartition(b"\n")
        if tail:  # A line that a crash cut off goes. One that an editor saved without its line end stays.
            with self._output.open("ab") as file:
                try:
                    json.loads(tail)
                    file.write(b"\n")
                except ValueError:
                    file.truncate(len(data) - len(tail))
        self.done = {*listed, *(name.decode() for name in re.findall(rb'"batch": "(\d+)"', whole))}
