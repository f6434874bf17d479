import json
import os
import shutil
import sys
import time

import pytest

from hub.packages import commit, git, greeter, greeting, list_in, listed, project, release, start_envhub, wheel


def state(home):
    return (home / "envhub.lock").read_text(), sorted(home.glob("installed/*")), sorted(home.glob("packages/*/"))


@pytest.fixture
def earlier(acme, cli, home, untried):
    """What the home holds with shop 1.0 installed."""
    release(acme, "shop")
    assert cli("install", "shop", "--yes")[0] == 0
    return state(home)


def test_install_upgrade_downgrade_and_uninstall(acme, cli, home, untried):
    for version in ("1.9", "1.10", "2.0rc1"):
        release(acme, "shop", version)
    for request, expected in [("shop", "shop 1.10"), ("shop@1.9", "shop 1.9"), ("shop@2.0rc1", "shop 2.0rc1")]:
        assert cli("install", request, "--yes")[0] == 0
        assert greeting("shop") == expected
    assert "has shop 1.10, 1.9, 2.0rc1, and not 3" in cli("install", "shop@3", "--yes")[2]
    assert cli("uninstall", "shop")[0] == 0
    assert "shop" not in listed(cli) and cli("info", "shop")[0] == cli("uninstall", "shop")[0] == 2


def test_old_files_go_unless_a_process_is_using_them(acme, cli, home, earlier):
    for version, folders in [("2.0", 1), ("3.0", 2)]:
        release(acme, "shop", version)
        cli("install", "shop", "--yes")
        assert len(list(home.glob("installed/*"))) == folders
        greeting("shop")


def test_no_code_runs_without_consent(tmp_path, cli, monkeypatch):
    folder = project(tmp_path / "shop", "shop", greeter())
    code, _, err = cli("install", folder)
    assert code == 2 and "add --yes" in err and str(folder) in err
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda *arguments, **options: sys.exit(1))
    assert cli("install", folder)[0] == 1
    assert not (folder / "built").exists() and "shop" not in listed(cli)


def test_a_wrong_hash_is_refused(acme, cli, home, earlier):
    release(acme, "shop", "2.0", sha256="0" * 64)
    code, _, err = cli("install", "shop", "--yes")
    assert code == 2 and f"where {'0' * 64} was expected" in err
    assert state(home) == earlier


def test_a_version_that_changed_since_it_was_installed_is_refused(acme, cli, home, earlier):
    (acme / "registry.toml").unlink()
    release(acme, "shop", source=greeter("'another'"))
    code, _, err = cli("install", "shop", "--yes")
    assert code == 2 and "should never change" in err and state(home) == earlier


@pytest.mark.parametrize(
    ("name", "requires", "cause"),
    [
        ("../escape", [], "cannot name an environment"),
        ("train", [], "`envhub train` is a command"),
        ("shop", ["envhub-rl>=99"], "needs envhub >=99"),
        ("shop", ["envhub"], "unrelated package"),
        ("shop", ["words @ https://me:hunter22@host.example/words.whl"], "has a password"),
    ],
)
def test_a_bad_wheel_is_refused(tmp_path, cli, home, earlier, name, requires, cause):
    code, _, err = cli("install", wheel(tmp_path, "hubtest_bad", "2.0", greeter(), requires, name), "--yes")
    assert code == 2 and cause in err and "hunter22" not in err
    assert state(home) == earlier


def test_a_wheel_must_be_what_its_registry_says(acme, cli, home, earlier):
    file = release(acme, "other")
    file.write_text(file.read_text().replace('name = "other"', 'name = "wanted"'))
    code, _, err = cli("install", "wanted", "--yes")
    assert code == 2 and "holds other 1.0, and not wanted 1.0" in err and state(home) == earlier


def test_an_upgrade_that_does_not_load_changes_nothing(acme, cli, home, index):
    release(acme, "shop")
    cli("install", "shop", "--yes")
    before = state(home)
    wheel(index, "hubtest_words", "1.0", "")
    release(acme, "shop", "2.0", "import os; os._exit(7)", ["hubtest-words"])
    code, _, err = cli("install", "shop", "--yes")
    assert code == 1 and "exit code 7" in err
    assert state(home) == before and greeting("shop") == "shop 1.0"


def test_an_install_that_is_killed_changes_nothing(tmp_path, acme, cli, home, earlier):
    stall = f"import os, select\nopen({str(tmp_path / 'reached')!r}, 'w')\nparent = os.getppid()\n"
    release(acme, "shop", "2.0", stall + "while os.getppid() == parent: select.select([], [], [], 0.05)\nos._exit(0)")
    with start_envhub("install", "shop", "--yes") as process:
        while not (tmp_path / "reached").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert state(home)[0] == earlier[0] and greeting("shop") == "shop 1.0"
    code, _, err = cli("install", "shop@1.0", "--yes")
    assert code == 0 and "An earlier install was interrupted" in err
    assert state(home) == earlier


@pytest.mark.slow
def test_two_installs_at_once_both_land(acme, cli):
    for name in ("left", "right"):
        release(acme, name)
    processes = [start_envhub("install", name, "--yes") for name in ("left", "right")]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0, 0]
    assert [greeting("left"), greeting("right")] == ["left 1.0", "right 1.0"]


def test_a_git_source_is_pinned_to_its_commit(tmp_path, acme, cli, untried):
    folder = tmp_path / "repository"
    project(folder / "envs", "shop", greeter("'first'"))
    first = commit(folder)
    project(folder / "envs", "shop", greeter("'second'"))
    second, url = commit(folder), f"git+{folder.as_uri()}"
    for ref, expected, words in [("", second, "second"), (f"@{first[:8]}", first, "first")]:
        [done] = json.loads(cli("install", f"{url}{ref}#subdirectory=envs", "--yes", "--json")[1])["environments"]
        assert (done["commit"], greeting("shop")) == (expected, words)
    assert "add #subdirectory=FOLDER" in cli("install", url, "--yes")[2]
    git(folder, "tag", "-a", "-m", "moved", "v1", first)
    entry = {"name": "shop", "source": f"{url}#subdirectory=envs"}
    for version, wrong in [("1.1", "1" * 40), ("1.2", git(folder, "rev-parse", "v1"))]:
        list_in(acme, entry | {"version": version, "commit": wrong})
        code, _, err = cli("install", f"shop@{version}", "--yes")
        assert code == 2 and wrong in err
    list_in(acme, entry | {"version": "1.0", "commit": second})
    assert cli("install", "shop@1.0", "--yes")[0] == 0 and greeting("shop") == "second"


def test_a_lock_reproduces_the_set_elsewhere(tmp_path, acme, cli, index, home, monkeypatch, untried):
    wheel(index, "hubtest_words", "1.0", "HELLO = 'old words'")
    release(acme, "shop", source=greeter("hubtest_words.HELLO", "import hubtest_words"), requires=["hubtest-words"])
    cli("install", "shop", project(tmp_path / "mine", "mine", greeter("'mine'")), "--yes")
    (tmp_path / "out").mkdir()
    assert cli("lock", tmp_path / "out/envhub.lock")[0] == 0
    moved = (tmp_path / "out").rename(tmp_path / "moved") / "envhub.lock"
    moved.write_bytes(b"\xef\xbb\xbf" + moved.read_bytes().replace(b"\n", b"\r\n"))
    original = (home / "envhub.lock").read_text()
    for gone in (tmp_path / "mine", home):
        shutil.rmtree(gone)
    wheel(index, "hubtest_words", "2.0", "HELLO = 'new words'")
    release(acme, "shop", "2.0")
    monkeypatch.setenv("ENVHUB_HOME", str(tmp_path / "second"))
    assert cli("install", "--lock", moved)[0] == 2
    assert cli("install", "--lock", moved, "--yes")[0] == 0
    assert [greeting("shop"), greeting("mine")] == ["old words", "mine"]
    assert (tmp_path / "second/envhub.lock").read_text() == original


@pytest.mark.slow
def test_two_environments_that_need_different_versions_run_in_one_process(acme, cli, index, untried):
    for name, version in [("old", "1.0"), ("later", "2.0")]:
        wheel(index, "hubtest_words", version, f"HELLO = '{name} words'")
        source = greeter("hubtest_words.HELLO", "import hubtest_words")
        release(acme, name, source=source, requires=[f"hubtest-words=={version}"])
    assert cli("install", "old", "later", "--yes")[0] == 0
    assert [greeting("old"), greeting("later")] == ["old words", "later words"]


@pytest.mark.slow
def test_a_package_named_like_one_of_the_hosts_is_isolated(tmp_path, cli):
    assert cli("install", wheel(tmp_path, "jinja2", "1.0", greeter("'mine'"), [], "twin"), "--yes")[0] == 0
    assert listed(cli)["twin"]["isolated"] and greeting("twin") == "mine"


@pytest.mark.parametrize(("text", "cause"), [("format = 2", "Upgrade envhub"), ("[[", "not valid TOML")])
def test_a_damaged_lock_is_never_overwritten_and_hides_no_bundled_environment(cli, home, earlier, text, cause):
    (home / "envhub.lock").write_text(text)
    code, out, err = cli("list")
    assert code == 0 and "tic-tac-toe" in out and cause in err
    assert cli("install", "shop", "--yes")[0] == cli("uninstall", "shop")[0] == 2
    assert state(home) == (text, *earlier[1:])


def test_lost_files_are_reported_and_installing_again_mends_them(cli, home, earlier):
    shutil.rmtree(home / "installed")
    assert listed(cli)["shop"]["status"] == "broken" and "Install it again" in cli("info", "shop")[2]
    assert cli("install", "shop", "--yes")[0] == 0 and greeting("shop") == "shop 1.0"


def test_a_huge_wheel_is_refused_unread(tmp_path, cli):
    (file := tmp_path / "huge-1.0-py3-none-any.whl").touch()
    os.truncate(file, 2**30 + 1)
    code, _, err = cli("install", file, "--yes")
    assert code == 2 and "over the limit" in err
