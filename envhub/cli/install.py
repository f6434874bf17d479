"""The commands that install, remove and publish environments."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from envhub.cli.options import AsJson, EnvSettings, Yes, assignments, confirm
from envhub.cli.output import plugins_on_stderr, print_json, say
from envhub.errors import InputError, redact
from envhub.terminal import printable

if TYPE_CHECKING:
    from envhub.hub.installing.install import InstallOutcome

_WHAT = "NAME[@VERSION], a package's folder, a wheel, git+URL[@REF], or verifiers:PACKAGE."


def install(
    requests: Annotated[list[str] | None, Argument(metavar="ENV...", help=_WHAT)] = None,
    registry: Annotated[str | None, Option(help="Look only here: a registry's name or location.")] = None,
    lock: Annotated[Path | None, Option(metavar="FILE", help="Install what `envhub lock` wrote down.")] = None,
    isolated: Annotated[bool, Option("--isolated", help="Give it a venv of its own, even with no conflict.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Install environments, without changing any package that you have."""
    from envhub.hub.installing import install as installer

    def consent(description: str) -> None:
        print(printable(redact(description)), file=sys.stderr)
        confirm("This runs code from outside envhub, with all your rights. Install it?", yes)

    if bool(requests) == bool(lock) or (lock and registry):
        raise InputError("Name what to install, or else give only --lock FILE. `envhub search` shows what there is.")
    if lock:
        outcomes = installer.install_lock(lock.expanduser().absolute(), consent, isolated)
    else:
        outcomes = installer.install(requests or [], consent, registry, isolated)
    if as_json:
        print_json({"environments": list(map(_facts, outcomes))})
        return
    for one in outcomes:
        name, how = one.manifest.name, ", in a venv of its own" if one.runtime.isolated else ""
        use = one.manifest.summary if one.manifest.is_bare_bridge else f"Train it with: envhub train {name}"
        say(f"{name} {one.manifest.version} is ready{how}. {use}")
    if not outcomes:
        say(f"{lock} lists nothing to install.")


def _facts(outcome: "InstallOutcome") -> dict[str, Any]:
    facts = {"name": outcome.manifest.name, "version": outcome.manifest.version}
    return facts | (outcome.locked.model_dump() if outcome.locked else {}) | {"isolated": outcome.runtime.isolated}


def uninstall(names: Annotated[list[str], Argument(metavar="NAME...")], as_json: AsJson = False) -> None:
    """Remove installed environments. Their runs, results and data stay."""
    from envhub.hub.catalogue import catalogue
    from envhub.hub.installing import install as installer

    installer.uninstall(names)
    if as_json:
        print_json({"uninstalled": names})
        return
    left = catalogue()
    for name in names:
        if name in left:
            say(f"Removed what was installed for {name}. The {left[name].origin} {name} stays.")
        else:
            say(f"Uninstalled {name}.")


def lock(file: Annotated[Path, Argument(help="Where to write it.")] = Path("envhub.lock")) -> None:
    """Write down what is installed, for `envhub install --lock` on another machine."""
    from envhub.hub.installing.install import export_lock

    wheels = export_lock(file.expanduser())
    beside = f" Keep {file}.wheels beside it: it holds what was installed from a path." if wheels else ""
    say(f"Wrote {file}.{beside}\nInstall it with: envhub install --lock {shlex.quote(str(file))}")


def publish(
    path: Annotated[str, Argument(metavar="PATH", help="The package's folder.")],
    registry: Annotated[str, Option(help="A registry's name, its file, or git+URL. A new file is created.")],
    tags: Annotated[list[str] | None, Option("--tag", help="A word for `envhub search`. Repeatable.")] = None,
    env_settings: EnvSettings = None,
    as_json: AsJson = False,
) -> None:
    """Build an environment, check it, and add it to a registry."""
    from envhub.authoring.publish import publish as run

    with plugins_on_stderr():
        done = run(path, registry, assignments(env_settings, "--set"), tags or ())
    release = done.release
    if as_json:
        print_json(release.model_dump() | {"registry": done.registry, "new": done.new})
        return
    say(f"{'Published' if done.new else 'Already published:'} {release.name} {release.version}, in {done.registry}")
    say(f"SHA-256: {release.sha256}")
    say(f"Install it with: envhub install {release.name} --registry {shlex.quote(done.registry)}")
