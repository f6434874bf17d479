import sys

import pytest

import envhub
from envhub.hub import registry
from hub.packages import greeter, greeting, listed, project, wheel


@pytest.fixture
def pip_installed(tmp_path):
    def lay_out(name, source, requires=()):
        module = f"hubtest_{name}"
        (tmp_path / f"{module}.py").write_text(source)
        (record := tmp_path / f"{module}-2.0.dist-info").mkdir()
        needs = "".join(f"Requires-Dist: {one}\n" for one in requires)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 2.0\n{needs}")
        (record / "entry_points.txt").write_text(f"[envhub.environments]\n{name} = {module}:Game\n")
        sys.path.append(str(tmp_path))
        return record

    return lay_out


@pytest.fixture
def bundled(tmp_path, monkeypatch, index):
    """Makes `needy` the one bundled environment. It greets with the words of the package that it imports."""
    wheel(index, "hubtest_words", "2.0", "HELLO = 'from a dependency'", ["envhub-rl", "envhub", "pydantic"])
    (tmp_path / "registry.toml").write_text('format = 1\n[[environment]]\nname = "needy"\npath = "needy"')
    monkeypatch.setattr(registry, "bundled_registry", lambda: tmp_path / "registry.toml")

    def require(*requirements, module="hubtest_words"):
        project(tmp_path / "needy", "needy", greeter(f"{module}.HELLO", f"import {module}"), requires=requirements)

    return require


def test_a_plugin_is_found_by_its_entry_point(pip_installed, cli):
    pip_installed("greeter", greeter("'hi'"), ["envhub-rl>=0.1", "absent; extra == 'x'"])
    assert greeting("greeter") == "hi"
    assert "pip uninstall" in cli("uninstall", "greeter")[2]


def test_a_broken_or_too_new_plugin_fails_alone(pip_installed, cli):
    pip_installed("broken", "raise SystemExit('boom')")
    pip_installed("future", greeter(), ["envhub-rl>=99"])
    pip_installed("garbled", greeter(), ["not a requirement!"])
    pip_installed("lacking", greeter(), ["hubtest-absent"])
    (pip_installed("damaged", greeter()) / "entry_points.txt").write_bytes(b"[envhub.environments]\n\xff")
    statuses = {name: row["status"] for name, row in listed(cli).items()}
    assert statuses.items() >= {"future": "incompatible", "garbled": "incompatible", "tic-tac-toe": "ready"}.items()
    assert "failed to load. SystemExit: boom" in cli("info", "broken")[2]
    assert "needs envhub >=99" in cli("install", "future")[2]
    assert "it needs hubtest-absent. Reinstall" in cli("install", "lacking")[2]
    assert cli("info", "tic-tac-toe")[0] == 0


def test_install_adds_only_what_the_host_lacks_and_never_fetches_envhub(bundled, cli, home):
    bundled("envhub-rl>=0.1", "hubtest-words>=2", "pydantic")
    assert listed(cli)["needy"]["status"] == "not installed"
    assert cli("install", "needy")[0] == 0
    assert [path.name for path in home.glob("packages/*/*.dist-info")] == ["hubtest_words-2.0.dist-info"]
    assert listed(cli)["needy"]["status"] == "ready"
    assert "The bundled needy stays" in cli("uninstall", "needy")[1]
    assert listed(cli)["needy"]["status"] == "not installed"


def test_first_use_installs_too(bundled):
    bundled("hubtest-words")
    assert greeting("needy") == "from a dependency"


def test_first_use_isolates_when_a_dependencys_own_needs_conflict(bundled, cli, index):
    wheel(index, "jinja2", "0.1", "HELLO = 'from another jinja2'")
    wheel(index, "hubtest_bridge", "1.0", "", ["jinja2==0.1"])
    bundled("hubtest-bridge", module="jinja2")
    assert greeting("needy") == "from another jinja2"
    assert listed(cli)["needy"].items() >= {"status": "ready", "isolated": True}.items()


@pytest.mark.parametrize("requirement", ["hubtest-words>=3", pytest.param("pydantic<1", marks=pytest.mark.slow)])
def test_a_failed_install_names_the_requirement_and_leaves_nothing(bundled, cli, home, requirement):
    bundled(requirement)
    code, _, err = cli("install", "needy")
    assert code == 1 and requirement in err.partition("Could not install")[2]
    assert not [path for path in (home / "packages").iterdir() if path.is_dir()]


def test_every_public_name_exists():
    assert all(getattr(envhub, name) for name in envhub.__all__)
