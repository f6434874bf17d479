import hashlib
import json
import tomllib

import pytest

from envhub.authoring import publish
from envhub.authoring.check import Report
from hub.packages import git, greeter, greeting, project, release


@pytest.fixture
def unchecked(monkeypatch):
    """The check passes at once."""
    monkeypatch.setattr(publish, "check", lambda source, settings: Report([]))


def test_a_published_version_installs_and_never_changes(tmp_path, cli, unchecked, untried):
    file, folder = release(tmp_path / "hub", "other"), project(tmp_path / "shop", "shop", greeter("'one'"))
    file.write_bytes(b"\xef\xbb\xbf# Our hub\r\n" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("publish", folder, "--registry", file, "--tag", "sales")[0] == 0
    text = file.read_text()
    _, entry = tomllib.loads(text)["environment"]
    assert text.startswith("# Our hub") and entry["tags"] == ["sales"]
    assert entry["sha256"] == hashlib.sha256((file.parent / entry["source"]).read_bytes()).hexdigest()
    assert cli("publish", folder, "--registry", file)[1].startswith("Already published")
    code, _, err = cli("publish", project(folder, "shop", greeter("'two'"), "1.0.0"), "--registry", file)
    assert code == 2 and "never changes" in err and file.read_text() == text
    assert cli("install", "shop", "--registry", file, "--yes")[0] == 0 and greeting("shop") == "one"


def test_the_wheel_is_what_is_checked(tmp_path, cli):
    source = greeter("(Path(__file__).parent / 'prompt.txt').read_text()", "from pathlib import Path")
    folder = project(tmp_path / "shop", "shop", source)
    (folder / "prompt.txt").write_text("left out of the wheel")
    assert greeting(folder) == "left out of the wheel"
    code, _, err = cli("publish", folder, "--registry", tmp_path / "hub")
    assert code == 1 and "prompt.txt" in err and "the wheel lacks a file" in err
    assert not (tmp_path / "hub").exists()


def test_a_push_that_loses_a_race_keeps_both_versions(tmp_path, cli, monkeypatch, unchecked):
    git(tmp_path, "init", "--bare", "hub.git")
    push = publish.commit_and_push

    def after_a_rival(*arguments):
        monkeypatch.setattr(publish, "commit_and_push", push)
        publish.publish(str(project(tmp_path / "rival", "rival", greeter())), str(tmp_path / "hub.git"), {})
        push(*arguments)

    monkeypatch.setattr(publish, "commit_and_push", after_a_rival)
    cli("registry", "add", "ours", tmp_path / "hub.git")
    assert cli("publish", project(tmp_path / "shop", "shop", greeter()), "--registry", "ours")[0] == 0
    rows = json.loads(cli("search", "About", "--json")[1])["environments"]
    assert [row["name"] for row in rows if row["registry"] == "ours"] == ["rival", "shop"]


@pytest.mark.parametrize(
    ("name", "registry", "cause"),
    [
        ("train", "registry.toml", "`envhub train` is a command"),
        ("shop", "https://host.example/registry.toml", "can only be read"),
        ("shop", "typo", "No registry named 'typo'"),
        ("shop", "shop/pyproject.toml", "format: Field required"),
    ],
)
def test_a_bad_name_or_registry_is_refused(tmp_path, cli, monkeypatch, name, registry, cause):
    monkeypatch.chdir(tmp_path)
    before = (project(tmp_path / "shop", name, greeter()) / "pyproject.toml").read_text()
    code, _, err = cli("publish", "shop", "--registry", registry)
    assert code == 2 and cause in err
    assert (tmp_path / "shop/pyproject.toml").read_text() == before and not (tmp_path / "registry.toml").exists()
