"""Describing a test exactly enough to tell whether two results took the same one."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from envhub.evaluation.records import Exam, digest
from envhub.hub.loading import Environment, load
from envhub.rollout.plans import held_out_episodes
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import Env, unwrap
from envhub.sdk.judge import Judge
from envhub.sdk.tasks import Split

_FRAMEWORKS = ("envhub", "gymnasium", "builtins", "typing")
_NOT_SOURCE = ("__pycache__", "tests")


def describe_exam(env: Environment, split: Split, count: int, seed: int) -> Exam:
    plan = held_out_episodes(env.tasks, split, count, seed)
    with closing(env.make()) as wrapped:
        inner = unwrap(wrapped)
        inner.reset(seed=plan[0].seed, options={"task": plan[0].task})  # `start` may be where it makes its judge.
        judges = sorted({judge.identity for judge in _judges(inner)})
        tasks = [to_jsonable_python(dict(iter(env.tasks.get(one.task))), fallback=_type_name) for one in plan]
        return Exam(
            env=env.name,
            version=env.version,
            source=_source_hash(_code_of(wrapped), whole_packages=inner.spec is not None, beside=_beside(env)),
            settings=env.settings,
            data=digest([resolve(inner.data_version()), tasks])[:16],
            split=split,
            tasks=len(plan),
            seed=seed,
            plan=plan_hash((one.task, one.seed) for one in plan),
            max_turns=inner.max_turns,
            judges=tuple(judges),
            replay="recorded" if judges and inner.replay == "exact" else inner.replay,
            bounds=(inner.min_reward, inner.max_reward),
            success_metric=inner.success_metric,
            labels=env.labels,
        )


def plan_hash(tasks_and_seeds: Iterable[tuple[str, int]]) -> str:
    return digest(list(tasks_and_seeds))[:16]


def _type_name(value: Any) -> str:
    """For what JSON cannot hold. Its repr may hold an address, which differs in every process."""
    return str(value.tolist()) if hasattr(value, "tolist") else type(value).__name__


def _code_of(env: gymnasium.Env[Any, Any]) -> list[Any]:
    """The classes, functions and wrapper arguments that decide what an environment does."""
    if isinstance(env, gymnasium.Wrapper):
        arguments = getattr(env, "_saved_kwargs", None) or {}
        return [type(env), *arguments.values(), *_code_of(env.env)]
    functions = [one for name in ("tools", "rewards", "metrics") for one in getattr(env, name, ())]
    return [*type(env).__mro__, *(one.func if isinstance(one, partial) else one for one in functions)]


def _source_hash(code: Sequence[Any], whole_packages: bool, beside: Mapping[str, Path]) -> str:
    """Over the files that define `code`: for a registered environment, every file of its packages."""
    names: list[str] = []
    files = dict(beside)
    for item in code:
        if not (inspect.isclass(item) or inspect.isroutine(item)):
            names.append(repr(item) if isinstance(item, int | float | str | None) else type(item).__name__)
            continue
        module = getattr(item, "__module__", None) or "builtins"
        if (package := module.partition(".")[0]) in _FRAMEWORKS:
            names += [item.__name__] if inspect.isclass(item) and issubclass(item, gymnasium.Wrapper) else []
            continue
        names.append(_definition(item))
        files |= _files_of(sys.modules.get(package if whole_packages else module))
    contents = {
        name: hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() for name, path in files.items()
    }
    return digest([names, contents])[:16]


def _beside(env: Environment) -> dict[str, Path]:
    """For a lone file, the modules in its folder that it imports, directly or not."""
    file = load(env.reference)[0].file if env.reference else None
    if file is None:
        return {}
    found, unread = {file}, [file]
    while unread:
        for name in _imported(unread.pop()):
            package = file.parent / name
            new = {*file.parent.glob(f"{name}.py"), *package.rglob("*.py")} - found
            found |= new
            unread += new
    return {path.relative_to(file.parent).as_posix(): path for path in found}


def _imported(file: Path) -> Iterator[str]:
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _definition(item: Any) -> str:
    """Tells apart two lambdas of one file, and covers a notebook's functions, which have no file."""
    with suppress(OSError, TypeError):
        return inspect.getsource(item)
    members = vars(item).values() if inspect.isclass(item) else ()
    return "".join([item.__qualname__, *(_definition(one) for one in members if inspect.isfunction(one))])


def _files_of(module: Any) -> dict[str, Path]:
    if not hasattr(module, "__path__"):
        file = Path(getattr(module, "__file__", None) or "")
        return {file.name: file} if file.is_file() else {}
    return {
        f"{module.__name__}/{path.relative_to(root).as_posix()}": path
        for root in map(Path, module.__path__)
        for path in root.rglob("*")
        if path.is_file() and not any(part in _NOT_SOURCE or part[0] == "." for part in path.relative_to(root).parts)
    }


def _judges(env: Env) -> Iterator[Judge]:
    own = [kind for kind in type(env).__mro__ if kind.__module__.partition(".")[0] not in _FRAMEWORKS]
    modules = {getattr(item, "__module__", "") for item in (*own, *getattr(env, "rewards", ()))}
    holders = [env, *own, *(sys.modules[name] for name in modules if name in sys.modules)]
    for holder in holders:
        yield from _judges_in(list(vars(holder).values()), depth=3 if holder is env or holder in own else 1)


def _judges_in(values: Iterable[Any], depth: int) -> Iterator[Judge]:
    for value in values if depth else ():
        if isinstance(value, Judge):
            yield value
        elif isinstance(value, BaseModel | Mapping):
            yield from _judges_in(dict(value).values() if depth > 1 else (), depth - 1)
        elif isinstance(value, list | tuple):
            yield from _judges_in(value, depth - 1)
