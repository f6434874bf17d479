"""Tiny packages, wheels and registries, which need no network to build or install."""

import hashlib
import inspect
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import tomlkit

GREETER = """
import envhub
{imports}
class Game(envhub.Env):
    def start(self, task):
        return {greeting}

    def respond(self, message):
        return envhub.Step(rewards=dict(right=message.text == "the password"), done=True)

    def expert(self, rng):
        return "the password"
"""


def greeter(greeting="'hello'", imports=""):
    return GREETER.format(greeting=greeting, imports=imports)


def wheel(folder, module, version, source, requires=(), environment=None):
    """The same arguments give the same bytes."""
    record = f"{module}-{version}.dist-info"
    head = f"Metadata-Version: 2.1\nName: {module}\nVersion: {version}\nSummary: About {environment}\n"
    files = {
        f"{module}.py": source,
        f"{record}/METADATA": head + "".join(f"Requires-Dist: {one}\n" for one in requires),
        f"{record}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/entry_points.txt": f"[envhub.environments]\n{environment} = {module}:Game\n" if environment else "",
        f"{record}/RECORD": "",
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    file = Path(folder, f"{module}-{version}-py3-none-any.whl")
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return file


def project(folder, name, source, version="1.0", requires=()):
    """A package's folder, with a build backend of its own that leaves a file `built` behind."""
    folder.mkdir(parents=True, exist_ok=True)
    module = f"hubtest_{name}"
    (folder / f"{module}.py").write_text(source)
    (folder / "backend.py").write_text(
        f"import zipfile\nfrom pathlib import Path\n{inspect.getsource(wheel)}\n"
        "def build_wheel(into, *more, **options):\n    Path('built').touch()\n"
        f"    return wheel(into, {module!r}, {version!r}, Path('{module}.py').read_text(), {requires!r}, {name!r}).name"
    )
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        f'[project]\nname = "{module}"\nversion = "{version}"\ndependencies = {json.dumps(requires)}\n'
        f'[project.entry-points."envhub.environments"]\n{name} = "{module}:Game"\n'
    )
    return folder


def release(registry, name, version="1.0", source=None, requires=(), **fields):
    """Add a version to the registry in this folder. By default it greets with its name and version."""
    file = wheel(registry, f"hubtest_{name}", version, source or greeter(repr(f"{name} {version}")), requires, name)
    entry = {"name": name, "version": version, "source": file.name}
    return list_in(registry, entry | {"sha256": hashlib.sha256(file.read_bytes()).hexdigest()} | fields)


def list_in(registry, entry):
    registry.mkdir(exist_ok=True)
    file = registry / "registry.toml"
    file.write_text((file.read_text() if file.exists() else "format = 1\n") + tomlkit.dumps({"environment": [entry]}))
    return file


def offline(monkeypatch, folder):
    """uv finds packages in `folder`/index, and nowhere else."""
    (folder / "index").mkdir(exist_ok=True)
    for name, value in {"UV_FIND_LINKS": folder / "index", "UV_OFFLINE": 1, "UV_CACHE_DIR": folder / "uv"}.items():
        monkeypatch.setenv(name, str(value))
    return folder / "index"


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "change"]):
        git(folder, *arguments)
    return git(folder, "rev-parse", "HEAD")


def start_envhub(*arguments):
    command = [sys.executable, "-m", "envhub", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def listed(cli):
    return {row["name"]: row for row in json.loads(cli("list", "--json")[1])["environments"]}


def greeting(name):
    import envhub

    with envhub.make(name) as env:
        return env.reset()[0].messages[0].text
