"""The commands that find and install environments."""

import json
import shlex

from typer import Typer

from envhub.cli.options import AsJson, EnvName
from envhub.cli.output import plugins_on_stderr, print_json, print_table, say
from envhub.errors import EnvhubError, InputError


def list_environments(as_json: AsJson = False) -> None:
    """List the environments."""
    from envhub.hub.catalogue import catalogue
    from envhub.hub.details import listing

    rows = [listing(manifest) for manifest in catalogue().values()]
    if as_json:
        print_json({"environments": rows})
    else:
        columns = ["name", "version", "status", "summary"]
        print_table(columns, ([row[column] for column in columns] for row in rows))


def info(name: EnvName, as_json: AsJson = False) -> None:
    """Show an environment's settings, tasks and recommendations."""
    from envhub.hub.details import details

    with plugins_on_stderr():
        facts = details(name)
    if as_json:
        print_json(facts)
        return
    title = " ".join(filter(None, [facts["name"], facts["version"]]))
    say(f"{title} ({facts['status']})\n{facts['summary']}\n")
    if "settings" not in facts:
        say(f"`envhub install {name}` installs what it needs.")
        return
    tasks = ", ".join(f"{split} {'endless' if count is None else count}" for split, count in facts["tasks"].items())
    recommended = ", ".join(f"{key}={value}" for key, value in facts["recommended"].items())
    say(f"Tasks:       {tasks}\nTurn limit:  {facts['max_turns']}\nReplay:      {facts['replay']}")
    say(f"Players:     {', '.join(facts['players']) or 'none'}\nRecommends:  {recommended or 'the defaults'}\n")
    if facts["settings"]:
        rows = [
            [key, "required" if one["required"] else json.dumps(one["default"]).strip('"'), one["values"], one["about"]]
            for key, one in facts["settings"].items()
        ]
        print_table(["--set", "default", "values", "meaning"], rows)
    say(f"\nTrain it with: envhub train {shlex.quote(name)}")


def install(name: EnvName, as_json: AsJson = False) -> None:
    """Install what a bundled environment needs, and check that it loads."""
    from envhub.hub.catalogue import find
    from envhub.hub.install import install as install_dependencies
    from envhub.hub.loading import load

    manifest = find(name)
    with plugins_on_stderr():
        added = install_dependencies(manifest)
        load(name)
    if as_json:
        print_json({"name": name, "version": manifest.version, "installed": added})
    else:
        say(f"{name} {manifest.version} is ready. Train it with: envhub train {name}")


def commands_of(name: str) -> Typer | None:
    """An environment's own commands, or None if no environment has that name."""
    import pkgutil

    from envhub.hub.catalogue import catalogue
    from envhub.hub.loading import load

    if name not in catalogue():
        return None
    with plugins_on_stderr():
        target = load(name)[1].commands
        if target is None:
            raise InputError(f"{name} has no commands of its own. Try: envhub info {name}")
        own = pkgutil.resolve_name(target)
    if not isinstance(own, Typer):
        raise EnvhubError(f"The commands of {name}, {target}, are not a typer.Typer.")
    return own
