"""`constrain` and `compact` belong to the player."""

import csv
import io
import json

import pytest
from fastapi.testclient import TestClient

import envhub
from endpoints import completion, serve
from envhub.evaluation.aids import CONSTRAIN_FILE, aids_of, mark_constrained
from envhub.evaluation.settings import EvalSettings
from envhub.store.database import Store
from envhub.store.runs import RunLog, run_folder
from envhub.web.app import create_app


def aids(folder, **settings):
    with Store() as store:
        return sorted(aids_of("it", folder, EvalSettings(**settings), store))


def test_a_folder_plays_as_it_was_trained_unless_the_user_says(tmp_path):
    assert aids(tmp_path) == [] and aids(tmp_path, constrain=True) == ["constrain"]
    with pytest.raises(envhub.InputError, match="not trained with compact"):
        aids(tmp_path, compact=True)
    mark_constrained(tmp_path)
    (tmp_path / "compact.json").touch()
    assert aids(tmp_path) == ["compact", "constrain"] and aids(tmp_path, constrain=False, compact=False) == []
    (tmp_path / "config.json").touch()
    with pytest.raises(envhub.InputError, match="always makes prompts compact"):
        aids(tmp_path, compact=False)


def test_a_folder_inside_a_run_goes_by_the_runs_settings():
    with Store() as store:
        RunLog(store, "held").begin("tic-tac-toe", None, "base", {"constrain": True}, 0)
        RunLog(store, "free").begin("tic-tac-toe", None, "base", {}, 0)
    assert [aids(run_folder(name) / "adapter") for name in ("held", "free")] == [["constrain"], []]


@pytest.mark.parametrize(("text", "cause"), [("[", "damaged"), ("[]", "damaged"), ('{"format": 2}', "Upgrade")])
def test_a_mark_that_cannot_be_read_is_refused(tmp_path, text, cause):
    (tmp_path / CONSTRAIN_FILE).write_text(text)
    with pytest.raises(envhub.EnvhubError, match=cause):
        aids(tmp_path)


def test_one_model_with_and_without_a_grammar_has_two_rows_on_one_board(cli, tmp_path):
    def last_free(path, body, headers):
        return completion(body["messages"][-1]["content"][-1])

    with serve(last_free) as url:
        command = ("eval", "tic-tac-toe", "-m", f"m@{url}", "-n", 2)
        assert "m [constrained]" in cli(*command, "--constrain")[1]
        assert "m [constrained]" in cli("leaderboard")[1] and "m [constrained]" in cli("results")[1]
        assert "constrained" not in cli(*command)[1]
        assert "compact is for local models" in cli(*command, "--compact")[2]
    rows = list(csv.DictReader(io.StringIO(cli("leaderboard", "--format", "csv")[1])))
    assert (
        sorted(row["constrain"] for row in rows) == ["False", "True"] and len({row["fingerprint"] for row in rows}) == 1
    )
    held = next(row["id"] for row in rows if row["constrain"] == "True")
    cli("results", "export", held, tmp_path / "held.json")
    assert json.loads((tmp_path / "held.json").read_text())["player"]["sampling"]["constrain"] is True
    with TestClient(create_app(), base_url="http://127.0.0.1") as client:
        assert all("m [constrained]" in client.get(page).text for page in ("/leaderboard", f"/results/{held}"))


@pytest.mark.slow
def test_a_run_is_evaluated_with_the_aids_that_it_trained_with(tiny_model):
    from envhub_trainer import train

    train("tic-tac-toe", model=tiny_model, run="r", steps=1, groups=1, eval_tasks=1, constrain=True, compact=True)
    [aided], [bare] = (
        envhub.evaluate("tic-tac-toe", "run:r", n=4, **settings).results
        for settings in ({}, {"constrain": False, "compact": False})
    )
    assert (aided.label, bare.label) == ("run:r@1 [constrained, compact]", "run:r@1") and aided.exam == bare.exam
    assert (aided.metrics["illegal"], bare.metrics["illegal"]) == (0, 1)
    assert aided.request_tokens[0] < bare.request_tokens[0] - 50
