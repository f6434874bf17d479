"""Importing an environment's class from a package or a lone file, beside others that use the same module names."""

import hashlib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from envhub.errors import EnvhubError, InputError, describe, did_you_mean
from envhub.hub.manifest import Manifest
from envhub.sdk.env import Env

_lock = threading.RLock()
_roots: dict[Path, frozenset[str]] = {}
"""The folders that environments were imported from, the latest last, with the top-level modules of each."""
_shelved: dict[tuple[Path | None, str], dict[str, ModuleType]] = {}


def import_class(manifest: Manifest) -> tuple[Manifest, type[Env]]:
    """The class, and the manifest with whatever only the code could tell."""
    try:
        with _lock, _searched_first(manifest):
            if manifest.file is not None:
                return _from_file(manifest, manifest.file)
            kind = pkgutil.resolve_name(manifest.target)
            if manifest.guest is not None:
                _admit(manifest.guest)
            if manifest.argument is not None:
                kind = kind.environment(manifest.argument)
    except EnvhubError:
        raise
    except (Exception, SystemExit) as error:
        failure = InputError if manifest.path else EnvhubError
        raise failure(f"The environment {manifest.reference!r} failed to load. {describe(error)}") from error
    if not (isinstance(kind, type) and issubclass(kind, Env)):
        raise EnvhubError(f"The entry point of {manifest.name!r}, {manifest.target}, is not a subclass of envhub.Env.")
    return manifest, kind


def import_bridge(manifest: Manifest) -> ModuleType:
    """Import a bridge's module, which must load before its dependencies are installed."""
    with _lock, _searched_first(manifest):
        return importlib.import_module(manifest.target)


def _admit(guest: Path) -> None:
    """Make a guest importable in its worker, and in the processes that it starts."""
    sys.path.append(str(guest))
    os.environ["PYTHONPATH"] = str(guest)


def mount(root: Path, package: str | None = None) -> None:
    """Give this folder's modules precedence over other environments', and `package` precedence over any other."""
    with _lock:
        if next(reversed(_roots), None) == root and str(root) in sys.path:
            return
        names = _roots.pop(root, None) or frozenset(module.name for module in pkgutil.iter_modules([str(root)]))
        for name in names:
            owner = _root_of(sys.modules[name]) if name in sys.modules else root
            if owner != root and (owner in _roots or name == package):
                family = [one for one in list(sys.modules) if one.partition(".")[0] == name]
                _shelved[owner, name] = {one: sys.modules.pop(one) for one in family}
            if name not in sys.modules:
                sys.modules.update(_shelved.pop((root, name), {}))
        # Behind the host's own packages, so that a folder of notes called `datasets` cannot break the trainer.
        rivals = [str(other) for other, theirs in _roots.items() if theirs & names and str(other) in sys.path]
        for entry in (str(root), *rivals):
            if entry not in sys.path or entry in rivals:
                sys.path[:] = [*(one for one in sys.path if one != entry), entry]
        _roots[root] = names


@contextmanager
def _searched_first(manifest: Manifest) -> Iterator[None]:
    if (root := manifest.root) is None:
        yield
        return
    importlib.invalidate_caches()
    mount(root, manifest.package)
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))


def _root_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).parents[1 if hasattr(module, "__path__") else 0] if file else None


def _from_file(manifest: Manifest, file: Path) -> tuple[Manifest, type[Env]]:
    module = _run_file(file)
    classes = {name: one for name, one in vars(module).items() if isinstance(one, type) and issubclass(one, Env)}
    own = {one: name for name, one in classes.items() if one.__module__ == module.__name__}
    # A class that another one extends is most likely not meant to be played.
    leaves = [name for one, name in own.items() if not any(one in other.__mro__[1:] for other in own)]
    chosen = manifest.target or (leaves[0] if len(leaves) == 1 else None)
    if not leaves and not chosen:
        raise InputError(f"{file} defines no subclass of envhub.Env.")
    if chosen is None:
        raise InputError(f"{file} defines {', '.join(leaves)}. Pick one, as in {file}:{leaves[0]}")
    if chosen not in classes:
        raise InputError(f"{file} has no environment class {chosen!r}.{did_you_mean(chosen, classes)}")
    kind = classes[chosen]
    facts = {
        "name": re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_+", "-", chosen.strip("_")).lower() or "env",
        "summary": (kind.__doc__ or module.__doc__ or "").strip().partition("\n")[0],
        "target": f"{module.__name__}:{chosen}",
    }
    return manifest.model_copy(update=facts), kind


def _run_file(file: Path) -> ModuleType:
    name = file.stem
    taken = name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file)
    if taken or not name.isidentifier() or name in sys.stdlib_module_names:
        name = f"envhub_file_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
