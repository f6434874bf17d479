"""A command that the viewer or `info` suggests for training an environment does train it."""

import re
import shlex
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from envhub.web.app import create_app
from web.reading import read

FIRST_PARTY = ["tic-tac-toe", "2048", "temporal-clue", "python-math", "order-desk", "email-search"]
SMALL = "--steps 3 --groups 4 --group-size 2 -n 1 --max-tokens 6 -o warm_start_tasks=2"


def suggestions(cli, name):
    """Collect the commands of its page and its README there, of `info`, and of an empty list of runs.

    One that names a model of its own is for other hardware.
    """
    with TestClient(create_app(), base_url="http://127.0.0.1") as client:
        blocks = [block for page in (f"/environments/{name}", "/runs") for block in read(client, page).all("pre")]
    lines = [block.text for block in blocks] + cli("info", name)[1].splitlines()
    found = (re.findall(rf"envhub ((?:train|sft) {name}\b.*?)(?= #| envhub |$)", line) for line in lines)
    return sorted({command for commands in found for command in commands if "--model" not in command})


def weights_after(cli, command, *more):
    """Run a command. Return what it printed, and the LoRA's matrices that start at zero."""
    from safetensors.numpy import load_file

    code, out, err = cli(*shlex.split(command), *more)
    assert code == 0, err
    weights = load_file(Path(re.search(r"Adapter: (.*)", out)[1], "adapter_model.safetensors"))
    return out, [matrix for key, matrix in weights.items() if "lora_B" in key]


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_PARTY)
def test_each_changes_the_adapter_of_a_model_that_never_gives_a_valid_reply(cli, tiny_model, name):
    commands = suggestions(cli, name)
    assert f"train {name}" in commands
    for command in commands:
        out, weights = weights_after(cli, f"{command} {SMALL}", "--model", tiny_model)
        assert any(matrix.any() for matrix in weights), command
        train_on = re.search(r"Train on: +envhub (.*)", out)[1]
        assert ": 4 steps" in cli(*shlex.split(train_on), "--steps", 4)[1], train_on


@pytest.mark.slow
def test_what_new_suggests_trains_its_environment(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [command] = re.findall(r"envhub (train .*)", cli("new", "mine")[1])
    _, weights = weights_after(cli, f"{command} {SMALL}", "--model", tiny_model)
    assert any(matrix.any() for matrix in weights)


@pytest.mark.slow
def test_the_name_that_a_runs_page_gives_its_warm_start_plays_that_step(cli, tiny_model):
    for name, start in (("warm", "true"), ("cold", "false")):
        cli(*shlex.split(f"train tic-tac-toe {SMALL} -o warm_start={start} --run {name}"), "--model", tiny_model)
    with TestClient(create_app(), base_url="http://127.0.0.1") as client:
        assert "run:warm@warm-start" in client.get("/runs/warm").text
        assert "@warm-start" not in client.get("/runs/cold").text
    assert "run:warm@1 " in cli("eval", "tic-tac-toe", "-m", "run:warm@warm-start", "-n", 1)[1]
    assert "has no checkpoint 'warm-start'" in cli("eval", "tic-tac-toe", "-m", "run:cold@warm-start")[2]
