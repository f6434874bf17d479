import json
import sys
import zipfile

import pytest

import envhub
from envhub.hub import registry

SOURCE = """
import envhub
{imports}
class Game(envhub.Env):
    def start(self, task):
        return {greeting}
"""


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("hubtest")]:
        del sys.modules[name]


def metadata(name, requires):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.0\n" + "".join(
        f"Requires-Dist: {one}\n" for one in requires
    )


@pytest.fixture
def pip_installed(tmp_path):
    def lay_out(name, source, requires=()):
        module = f"hubtest_{name}"
        (tmp_path / f"{module}.py").write_text(source)
        (record := tmp_path / f"{module}-2.0.dist-info").mkdir()
        (record / "METADATA").write_text(metadata(module, requires))
        (record / "entry_points.txt").write_text(f"[envhub.environments]\n{name} = {module}:Game\n")
        sys.path.append(str(tmp_path))

    return lay_out


@pytest.fixture
def bundled(tmp_path, monkeypatch):
    """A registry whose one environment needs a package, which uv finds in a local folder and nowhere else."""
    (wheels := tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(wheels / "hubtest_words-2.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("hubtest_words.py", "HELLO = 'hello from a dependency'")
        wheel.writestr("hubtest_words-2.0.dist-info/METADATA", metadata("hubtest-words", ["envhub-rl"]))
        wheel.writestr("hubtest_words-2.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("hubtest_words-2.0.dist-info/RECORD", "")
    for name, value in {"UV_FIND_LINKS": wheels, "UV_OFFLINE": 1, "UV_CACHE_DIR": tmp_path / "uv"}.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "registry.toml").write_text('format = 1\n[[environment]]\nname = "needy"\npath = "needy"')
    monkeypatch.setattr(registry, "bundled_registry", lambda: tmp_path / "registry.toml")
    (folder := tmp_path / "needy").mkdir()
    (folder / "hubtest_needy.py").write_text(
        SOURCE.format(imports="import hubtest_words", greeting="hubtest_words.HELLO")
    )

    def require(*requirements):
        (folder / "pyproject.toml").write_text(
            f'[project]\nname = "needy"\nversion = "1"\ndependencies = {json.dumps(requirements)}\n'
            '[project.entry-points."envhub.environments"]\nneedy = "hubtest_needy:Game"'
        )

    return require


def statuses(cli):
    return {row["name"]: row["status"] for row in json.loads(cli("list", "--json")[1])["environments"]}


def test_a_plugin_is_found_by_its_entry_point(pip_installed):
    pip_installed("greeter", SOURCE.format(imports="", greeting="'hi'"), ["envhub-rl>=0.1", "absent; extra == 'x'"])
    assert envhub.make("greeter").reset()[0].messages[0].text == "hi"


def test_a_broken_or_too_new_plugin_fails_alone(pip_installed, cli):
    pip_installed("broken", "raise RuntimeError('boom')")
    pip_installed("future", SOURCE.format(imports="", greeting="'hi'"), ["envhub-rl>=99"])
    assert statuses(cli).items() >= {"future": "incompatible", "tic-tac-toe": "ready"}.items()
    assert "failed to load. RuntimeError: boom" in cli("info", "broken")[2]
    assert "needs envhub >=99" in cli("install", "future")[2]
    assert cli("install", "tic-tac-toe")[0] == 0


def test_install_puts_missing_dependencies_under_the_home_and_never_fetches_envhub(bundled, cli, home):
    bundled("envhub-rl>=0.1", "hubtest-words>=2", "pydantic")
    assert statuses(cli) == {"needy": "not installed"}
    assert json.loads(cli("install", "needy", "--json")[1])["installed"] == ["hubtest-words>=2"]
    assert [path.name for path in home.glob("packages/*/*.dist-info")] == ["hubtest_words-2.0.dist-info"]
    assert statuses(cli) == {"needy": "ready"}


def test_first_use_installs_too(bundled):
    bundled("hubtest-words")
    assert envhub.make("needy").reset()[0].messages[0].text == "hello from a dependency"


@pytest.mark.parametrize("requirement", ["hubtest-words>=3", "pydantic<1"])
def test_a_failed_install_names_the_requirement_and_leaves_nothing(bundled, cli, home, requirement):
    bundled(requirement)
    code, _, err = cli("install", "needy")
    assert code == 1 and requirement in err.partition("Could not install")[2]
    assert not [path for path in (home / "packages").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 2\nnew = 1", "Upgrade envhub"),
        ("format = ", "not valid TOML"),
        ('format = 1\n[[environment]]\nname = "../x"\npath = "x"', r"environment\.0\.name"),
    ],
)
def test_a_bad_registry_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "registry.toml").write_text(text)
    with pytest.raises(envhub.InputError, match=cause):
        registry.read_registry(tmp_path / "registry.toml")


def test_every_public_name_exists():
    assert all(getattr(envhub, name) for name in envhub.__all__)
