"""Describe the public surface as nested dictionaries, in which anything compatible is an added key.

A parameter has `position` if it can be given by place, `keyword` if by name, and `optional` if it can be left out.
Everything is reached as a user reaches it, so no internal module or class is named here.
"""

import asyncio
import inspect
import json
import pkgutil
import re
import tomllib
import typing
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import pydantic
import typer

import envhub
import envhub_trainer
from envhub import client
from released.usage import CHAT, output, send, training_server
from serving import in_thread

_MODULES = ("envhub", "envhub.rewards", "envhub.client", "envhub_trainer")
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__add__")
_BOOKKEEPING = ("env_keys_given", "task_stamp", "data_stamp", "asked")
"""What a run notes among its settings for resuming. The stored home covers it."""
_ENVIRONMENTS = Path(__file__).parents[2] / "environments"


def python_names():
    found = {}
    for module in map(import_module, _MODULES):
        found[module.__name__] = {name: _described(getattr(module, name)) for name in module.__all__}
    return found


def settings(known):
    """Describe each set of settings. The keys in `known` are tried too, since a key need not be a field."""
    kinds = {
        "train": envhub_trainer.TrainConfig,
        "sft": envhub_trainer.SftConfig,
        "evaluate": _validator(lambda: envhub.evaluate("tic-tac-toe", "random", n="no number")),
        "serve": _validator(lambda: in_thread("no-model", max_tokens="no number").__enter__()),
    }
    kinds |= {f"environment {name}": kind.Config for name, kind in _first_party().items()}
    return {name: _settings(kind, known.get(name, {}).get("parameters", {})) for name, kind in kinds.items()}


def commands(cli):
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as called:
        cli("--help")
    apps = {"envhub": called.call_args.args[0]}
    apps |= {
        f"envhub {name}": pkgutil.resolve_name(env.commands) for name, env in _first_party().items() if env.commands
    }
    return {name: command for prefix, app in apps.items() for name, command in _commands(prefix, app)}


def returned_objects(root):
    """Describe what the functions return, in the unpacked home at `root`."""
    letters, sums, cafe = (root / "samples" / f"{name}.py" for name in ("letters", "sums", "cafe"))
    small = {"model": str(root / "model"), "lora_rank": 2, "max_tokens": 4, "eval_tasks": 2, "progress": False}
    judged = {"steps": 1, "groups": 1, "group_size": 2, "judge": {"model": "ranker"}}
    player = {"n": 1, "base_url": envhub.Judge(model="judge").url}
    with envhub.make(letters) as env:
        transitions = {"reset": env.reset(seed=0)[1], "step": env.step("aeiou")[4], "task": env.task}
    objects = {
        "Env": transitions,
        "check": envhub.check(letters, tasks=1),
        "evaluate": envhub.evaluate(sums, ["expert", "random"], n=2, rollouts=2, progress=False),
        "play": [*envhub.play(sums, "expert", n=1), *envhub.play(cafe, "player", **player)],
        "train": envhub_trainer.train(letters, run="from-python", **small, **judged),
        "sft": envhub_trainer.sft(letters, tasks=2, **small),
        "SimulatedUser.begin": envhub.SimulatedUser().begin("", str, env.np_random),
    }
    objects["RankingJudge.rank"] = envhub.RankingJudge(model="ranker").rank(objects["play"])
    return {name: _shape(value) for name, value in objects.items()}


def json_outputs(root, cli):
    """Describe what the commands print with --json, in the unpacked home at `root`."""
    letters, sums = root / "samples" / "letters.py", root / "samples" / "sums.py"
    small = ("--model", root / "model", "--eval-tasks", 2, "-o", "lora_rank=2", "-o", "max_tokens=8")
    grpo = ("train", letters, *small, "--steps", 1, "--groups", 2, "--run", "new-grpo")
    lines = {
        "train --dry-run": (*grpo, "--dry-run"),
        "train": grpo,
        "sft": ("sft", letters, *small, "--tasks", 2, "--run", "new-sft"),
        "runs list": ("runs", "list"),
        "runs show (train)": ("runs", "show", "new-grpo"),
        "runs show (sft)": ("runs", "show", "new-sft"),
        "export": ("export", "new-grpo", "--out", root / "new-export"),
        "forecast": ("forecast", "new-grpo"),
        "eval": ("eval", sums, "-m", "expert", "-m", "random", "-n", 2, "-r", 2),
        "results list": ("results", "list"),
        "results import": ("results", "import", root / "exported.json"),
        "verify": ("verify", root / "exported.json"),
        "leaderboard": ("leaderboard", "sums"),
        "check": ("check", "tic-tac-toe", "-n", 4),
        "new": ("new", root / "new-env"),
        "list": ("list",),
        "info": ("info", letters),
        "search": ("search", "greeter"),
        "registry list": ("registry", "list"),
        "email-search search": ("email-search", "search", "budget"),
        "uninstall": ("uninstall", "greeter"),
    }
    return {name: _shape(output(cli, *line)) for name, line in lines.items()}


def server(root):
    """Describe the routes from the server's own manual, and its answers from a short session of the client."""
    with training_server(root, state="new", lora_rank=2) as http:
        url = str(http.base_url).removesuffix("/v1/")
        manual = http.get(f"{url}/openapi.json").json()
        answers = asyncio.run(_client_session(url))
        answers["chat"] = send(http, "/chat/completions", CHAT | {"model": "new", "logprobs": True, "seed": 0})
        answers["models"] = http.get("/models").json()
        answers["error"] = http.get("/jobs/none").json()
        answers["health"] = http.get(f"{url}/health").json()
    schemas = manual["components"]["schemas"]
    routes = {
        f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}": _route(operation, schemas)
        for path, methods in manual["paths"].items()
        for method, operation in methods.items()
    }
    return {"routes": routes, "answers": {name: _shape(answer) for name, answer in answers.items()}}


async def _client_session(url):
    async with client.TrainableModel("new", url) as model:

        async def episode(seed):
            with client.Trajectory(reward=seed) as trajectory:
                await model.openai_client().chat.completions.create(model="new", seed=seed, **CHAT)
            return trajectory

        groups = await client.gather([map(episode, range(2))], progress=False)
        return {"gather": groups, "train": await model.train(groups), "info": await model.info()}


def _described(thing):
    if thing in (envhub_trainer.TrainConfig, envhub_trainer.SftConfig):
        return {}  # See `settings`.
    if not inspect.isclass(thing):
        return signature(thing) if callable(thing) else {}
    members = {name: _member(thing, name) for name in _public_names(thing)}
    exported = [getattr(envhub, name) for name in envhub.__all__]
    bases = {base.__name__: True for base in thing.__mro__[1:-1] if base in exported or not _is_ours(base)}
    bases.pop("Generic", None)
    described = {"members": members, "bases": bases}
    with suppress(ValueError):  # A plain exception has no signature.
        described |= signature(thing)
    return described


def signature(function):
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if stars := {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind):
            parameters[stars] = {"optional": True}
            continue
        entry = parameters[parameter.name] = {}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            entry["position"] = position
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            entry["keyword"] = True
        if parameter.default is not parameter.empty:
            entry |= _default(parameter.default)
    return {"parameters": parameters, "async": inspect.iscoroutinefunction(function)}


def _default(value):
    """Keep a default as text, so that it is compared whole. One that JSON cannot hold only counts as a default."""
    try:
        return {"optional": True, "default": json.dumps(str(value) if isinstance(value, Path) else value)}
    except TypeError:
        return {"optional": True}


def _is_ours(kind):
    return kind.__module__.partition(".")[0] in ("envhub", "envhub_trainer")


def _public_names(kind):
    own = [base for base in kind.__mro__ if _is_ours(base)]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names - {"model_config", "model_post_init"} if name[0] != "_" or name in _PROTOCOLS)


def _member(kind, name):
    member = getattr(kind, name, None)
    return signature(member) if inspect.isfunction(member) or inspect.ismethod(member) else {}


def _shape(value):
    """Return a value's keys or attributes, and its leaves' types. None says nothing, so it fits any type."""
    if value is None:
        return {}
    for kind in (bool, str, Path):
        if isinstance(value, kind):
            return {"is": kind.__name__}
    if isinstance(value, int | float):
        return {"is": "number"}
    if isinstance(value, Mapping):
        return {f"[{key}]": _shape(item) for key, item in value.items() if key not in _BOOKKEEPING}
    shape = {}
    if isinstance(value, list | tuple):
        shape["[]"] = _merged(map(_shape, value))
    for name in _public_names(type(value)) + [name for name in getattr(value, "__dict__", ()) if name[0] != "_"]:
        if not (isinstance(value, list) and hasattr(list, name)):
            attribute = getattr(value, name)
            shape[f".{name}"] = signature(attribute) if inspect.ismethod(attribute) else _shape(attribute)
    return shape


def _merged(shapes):
    shapes = list(shapes)
    if not all(isinstance(shape, dict) for shape in shapes):
        return min(shapes, key=str)
    keys = {key for shape in shapes for key in shape}
    return {key: _merged(shape[key] for shape in shapes if key in shape) for key in keys}


def _validator(attempt):
    """Return the pydantic class that refuses `attempt`'s bad setting."""
    try:
        attempt()
    except (envhub.InputError, pydantic.ValidationError) as error:
        while not isinstance(error, pydantic.ValidationError):
            error = error.__context__
        [kind] = {kind for kind in _subclasses(pydantic.BaseModel) if _is_ours(kind) and kind.__name__ == error.title}
        return kind
    raise AssertionError("The bad setting was accepted.")


def _subclasses(kind):
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _settings(kind, known):
    defaults = kind.model_construct()
    parameters = {name: {} for name, field in kind.model_fields.items() if field.is_required()}
    for name in {*kind.model_fields, *known}:
        if hasattr(defaults, name) and _accepts(kind, name, default := getattr(defaults, name)):
            annotation = kind.model_fields[name].annotation if name in kind.model_fields else None
            choices = {*_literals(annotation), *known.get(name, {}).get("choices", ())}
            accepted = {choice: True for choice in choices if _accepts(kind, name, choice)}
            parameters[name] = _default(default) | ({"choices": accepted} if accepted else {})
    return {"parameters": parameters}


def _accepts(kind, name, value):
    try:
        with suppress(ImportError):  # A bridge goes on to ask its library, which need not be installed.
            kind(**{name: value})
    except pydantic.ValidationError as error:
        return all(problem["type"] == "missing" for problem in error.errors())
    return True


def _literals(annotation):
    for argument in typing.get_args(annotation):
        yield from [argument] if isinstance(argument, str) else _literals(argument)


def _first_party():
    classes = {}
    for file in sorted(_ENVIRONMENTS.glob("*/pyproject.toml")):
        targets = tomllib.loads(file.read_text())["project"]["entry-points"].get("envhub.environments", {})
        classes |= {name: pkgutil.resolve_name(target) for name, target in targets.items()}
    return classes


def _commands(name, command):
    command = typer.main.get_command(command) if isinstance(command, typer.Typer) else command
    parameters = {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        entry = {} if parameter.required else _default(parameter.default)
        if parameter.multiple or parameter.nargs == -1:
            entry["repeats"] = True
        if parameter in arguments:
            parameters[f"argument {arguments.index(parameter) + 1}"] = entry
            continue
        spellings = sorted([*parameter.opts, *parameter.secondary_opts])
        for spelling in spellings:
            aliases = {other: True for other in spellings if other != spelling}
            parameters[spelling] = entry | {"takes_value": not parameter.is_flag, "aliases": aliases}
    yield name, {"parameters": parameters}
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {child}", subcommand)


def _route(operation, schemas):
    parameters = {
        f"{parameter['in']} {parameter['name']}": _field(parameter["schema"], parameter["required"], schemas)
        for parameter in operation.get("parameters", ())
        if parameter["in"] != "path"
    }
    if "application/json" in (body := operation.get("requestBody", {})).get("content", ()):
        parameters["body"] = _field(body["content"]["application/json"]["schema"], body.get("required"), schemas)
    return {"parameters": parameters, "status": min(operation["responses"])}


def _field(schema, required, schemas):
    entry = {} if required else _default(schema.get("default"))
    for option in _options(schema, schemas):
        if choices := option.get("enum", [option["const"]] if "const" in option else ()):
            entry["choices"] = entry.get("choices", {}) | dict.fromkeys(map(str, choices), True)
        for name, inner in option.get("properties", {}).items():
            entry.setdefault("parameters", {})[name] = _field(inner, name in option.get("required", ()), schemas)
    return entry


def _options(schema, schemas):
    """Yield the schemas that a value, or the items of its lists, may have."""
    if "$ref" in schema:
        yield from _options(schemas[schema["$ref"].rpartition("/")[2]], schemas)
        return
    yield schema
    for inner in (*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())):
        yield from _options(inner, schemas)
