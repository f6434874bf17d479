"""Tasks, and their division into splits that never overlap."""

import json
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from envhub.errors import InputError, did_you_mean
from envhub.hashing import derive_seed
from envhub.sdk.frozen import freeze
from envhub.terminal import counted
from envhub.validation import validate

Split: TypeAlias = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


class Task(BaseModel):
    """One problem. Any other keyword, such as `answer`, becomes an attribute.

    Without a `split`, a hash of its `id`, or else of its `prompt`, decides: 80% train, 10% val, 10% test.
    """

    model_config = ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)

    id: str = ""
    split: Split = "train"
    prompt: Any = None

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        fields = {key: freeze(item) for key, item in value.items()}
        # With no id, the prompt decides the split: a corrected answer or a new field must not move a task into train.
        anchor = fields.get("id") if fields.get("id") not in (None, "") else None
        if anchor is None:
            contents = {key: item for key, item in fields.items() if key not in ("id", "split")}
            fields["id"], anchor = _hashed(contents), _hashed(fields.get("prompt") or contents)
        if fields.get("split") is None:
            fields["split"] = _split_at(str(anchor))
        return fields

    if TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...

    else:

        def __getattribute__(self, name: str) -> Any:
            # A field such as `schema` or `json` wins over pydantic's method of that name.
            extra = None if name.startswith(("_", "model_")) else object.__getattribute__(self, "__pydantic_extra__")
            return extra[name] if extra and name in extra else super().__getattribute__(name)


def _split_at(anchor: str) -> Split:
    tenth = derive_seed("split", anchor) % 10
    return "test" if tenth == 0 else "val" if tenth == 1 else "train"


def id_of_prompt(prompt: str) -> str:
    """Return the id that `Task(prompt=prompt)` gets."""
    return _hashed({"prompt": prompt})


def split_of_prompt(prompt: str) -> Split:
    """Return the split that `Task(prompt=prompt)` gets."""
    return _split_at(_hashed(prompt or {"prompt": prompt}))


def _hashed(value: Any) -> str:
    return f"{derive_seed(json.dumps(value, sort_keys=True, default=_stable_form)):016x}"


def _stable_form(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    raise ValueError(f"a task that holds a {type(value).__name__} needs an id of its own")


def as_split(name: Any) -> Split:
    for split in SPLITS:
        if name == split:
            return split
    raise InputError(f"Unknown split {name!r}. The splits are train, val and test.{did_you_mean(str(name), SPLITS)}")


class TaskSet(Protocol):
    def count(self, split: Split) -> int | None:
        """How many tasks the split has, or None if it never runs out."""

    def get(self, task_id: str) -> Task: ...

    def stamp(self) -> str:
        """Changes when a task comes, goes or changes its split."""

    def at(self, split: Split, index: int, shuffle: int = 0) -> Task:
        """A task of the split's endless stream, which gives every task once before it repeats any."""


class SeededTasks:
    """A game's tasks. `val-7` is the seventh game of `val`, and that name is the game's seed."""

    def count(self, split: Split) -> None:
        return None

    def stamp(self) -> str:
        return "seeds"

    def get(self, task_id: str) -> Task:
        match = re.fullmatch(r"(train|val|test)-[0-9]{1,40}", task_id)
        if not match:
            raise InputError(f"Unknown task {task_id!r}. This environment's tasks have ids such as 'test-7'.")
        return Task(id=task_id, split=match[1])

    def at(self, split: Split, index: int, shuffle: int = 0) -> Task:
        return Task(id=f"{split}-{derive_seed(shuffle, index) if shuffle else index}", split=split)


class ListedTasks:
    """The tasks that an author listed."""

    def __init__(self, tasks: Iterable[Task | Mapping[str, Any]]) -> None:
        self._by_id: dict[str, Task] = {}
        for number, item in enumerate(tasks, 1):
            task = item if isinstance(item, Task) else validate(Task, item, f"Task number {number}")
            if self._by_id.setdefault(task.id, task) != task:
                raise InputError(f"Two tasks have the id {task.id!r}. A task has one id, and belongs to one split.")
        self._splits = {split: [task for task in self._by_id.values() if task.split == split] for split in SPLITS}

    def __iter__(self) -> Iterator[Task]:
        return iter(self._by_id.values())

    def count(self, split: Split) -> int:
        return len(self._splits[split])

    def stamp(self) -> str:
        return _hashed([[task.id for task in tasks] for tasks in self._splits.values()])

    def get(self, task_id: str) -> Task:
        if task_id not in self._by_id:
            raise InputError(f"Unknown task {task_id!r}.")
        return self._by_id[task_id]

    def at(self, split: Split, index: int, shuffle: int = 0) -> Task:
        tasks = self._splits[split]
        if not tasks:
            raise InputError(
                f"None of the environment's {counted(len(self._by_id), 'task')} is in the {split!r} split. "
                f"Add more tasks, or give some of them split={split!r}."
            )
        epoch, place = divmod(index, len(tasks))
        return tasks[_order(len(tasks), derive_seed(shuffle, epoch))[place]]


@lru_cache(maxsize=16)
def _order(size: int, seed: int) -> list[int]:
    # Python promises a stable stream for random() alone, not for shuffle().
    generator = random.Random(seed)
    return sorted(range(size), key=lambda _: generator.random())
