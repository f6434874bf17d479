"""Runs outlive a store that is lost or damaged."""

import json
import shutil

import pytest

from envhub.store.runs import claim_run

WEIGHTS = "adapter_model.safetensors"
SMALL = ("--groups", 1, "--group-size", 4, "-n", 2, "-o", "template.mood=calm", "-o", "spare_groups=1")
SMALL += ("-o", "constrain=false")  # A model card learns the kind of grammar from episodes, which only the store has.


@pytest.fixture(scope="module")
def trained_home(tiny_model, tmp_path_factory):
    from envhub.cli.app import main

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENVHUB_HOME", str(home := tmp_path_factory.mktemp("trained")))
        assert (
            main(["train", "tic-tac-toe", "--model", tiny_model, "--run", "mine", "--steps", "2", *map(str, SMALL)])
            == 0
        )
        assert main(["eval", "tic-tac-toe", "--model", "random", "-n", "200"]) == 0
    return home


@pytest.fixture(autouse=True)
def store(trained_home, home):
    shutil.copytree(trained_home, home)
    return home / "store.sqlite"


@pytest.fixture
def ask(cli):
    def run(*arguments):
        code, out, err = cli(*arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return run


def lose(store):
    for file in store.parent.glob("store.sqlite*"):
        file.unlink()


def forget_records(home):
    for name in ("run.json", "steps.jsonl"):
        (home / "runs" / "mine" / name).unlink()


def test_a_run_is_shown_exported_and_resumed_from_its_folder_alone(ask, store, home, tmp_path):
    shown = ask("runs", "show", "mine")
    ask("export", "mine", "-o", tmp_path / "before")
    lose(store)
    ask("export", "mine", "-o", tmp_path / "after")
    assert ask("runs", "show", "mine") == shown
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()
    resumed = ask("train", "tic-tac-toe", "--resume", "--steps", 3)
    assert resumed["before"]["reward"] == shown["held_out"][0]["reward"] and resumed["steps"] == 3
    lose(store)
    assert [step["step"] for step in ask("runs", "show", "mine")["steps"]] == [1, 2, 3]


def test_a_copied_folder_is_a_run_of_that_name_and_a_deleted_run_stays_deleted(ask, cli, home):
    shutil.copytree(home / "runs" / "mine", home / "runs" / "copy")
    assert cli("runs", "delete", "mine", "--yes")[0] == 0
    assert [(run["name"], run["step"]) for run in ask("runs")["runs"]] == [("copy", 2)]


@pytest.mark.parametrize("record", [None, "{", "[]", '{"format": 1}', '{"format": 2}'])
def test_a_new_run_never_takes_an_earlier_runs_folder(record, cli, store, home, tiny_model):
    weights = (home / "runs/mine/adapter" / WEIGHTS).read_bytes()
    lose(store)
    if record:
        (home / "runs/mine/run.json").write_text(record)
    code, _, err = cli("train", "tic-tac-toe", "--model", tiny_model, "--run", "mine", "--steps", 1, *SMALL)
    assert code == 2 and "pick a new name" in err and (home / "runs/mine/adapter" / WEIGHTS).read_bytes() == weights
    assert ("cannot be listed" in err) == bool(record) and ("Upgrade envhub" in err) == (record == '{"format": 2}')


def test_a_line_of_metrics_that_a_crash_cut_short_is_left_out(ask, store, home):
    lose(store)
    with (home / "runs/mine/steps.jsonl").open("a") as file:
        file.write('{"step": 3, "met')
    assert len(ask("runs", "show", "mine")["steps"]) == 2


def test_an_older_folder_gets_its_record_when_runs_are_listed(ask, store, home):
    forget_records(home)
    shown = ask("runs", "show", "mine")
    lose(store)
    assert ask("runs", "show", "mine") == shown


def test_an_older_folder_with_no_store_still_exports(ask, cli, store, home, tmp_path):
    forget_records(home)
    lose(store)
    code, out, err = cli("runs")
    assert code == 0 and "mine" in out and "weights and no settings" in err and cli("runs", "show", "mine")[0] == 0
    ask("export", "mine", "-o", tmp_path / "out")
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (home / "runs/mine/adapter" / WEIGHTS).read_bytes()
    assert "--model run:mine" in cli("train", "tic-tac-toe", "--run", "mine", "--resume")[2]


def test_a_store_that_is_no_database_names_the_cure_and_is_kept(ask, cli, store, home):
    shown = ask("runs", "show", "mine")
    store.write_bytes(b"rubbish" * 999)
    code, _, err = cli("runs")
    assert code == 1 and "`envhub runs recover`" in err
    with claim_run("another"):
        assert "Stop it first" in cli("runs", "recover")[2]
    assert "1 run, 0 results and 0 episodes" in cli("runs", "recover")[1]
    assert ask("runs", "show", "mine") == shown
    assert [file.read_bytes() for file in home.glob("damaged-store-*/store.sqlite")] == [b"rubbish" * 999]


@pytest.mark.parametrize("damage", ["cut short", "one page"])
def test_recovery_keeps_the_rows_that_can_be_read(damage, ask, store, home):
    whole, shown, data = ask("runs", "recover"), ask("runs", "show", "mine"), store.read_bytes()
    assert whole["set_aside"] is None
    forget_records(home)
    at = len(data) // 4096 * 3 // 4 * 4096
    store.write_bytes(data[:at] if damage == "cut short" else data[:at] + b"\xff" * 4096 + data[at + 4096 :])
    found = ask("runs", "recover")
    assert found["set_aside"] and found["results"] == 1 and ask("runs", "show", "mine") == shown
    assert whole["episodes"] * (0.5 if damage == "cut short" else 0.9) < found["episodes"] < whole["episodes"]


def test_sft_resumes_though_its_teachers_episodes_are_lost(ask, store, tiny_model):
    first = ask("sft", "tic-tac-toe", "--model", tiny_model, "--run", "warm", "-n", 2, "--eval-tasks", 1)
    lose(store)
    again = ask("sft", "tic-tac-toe", "--run", "warm", "--resume")
    assert again["conversations"] == first["conversations"] and "plays again" in again["warnings"][0]
