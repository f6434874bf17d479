from typing import ClassVar

import pytest

import envhub
from envhub.store.database import Store
from envhub_trainer import SftConfig, TrainConfig
from envhub_trainer.run.settings import resolve_settings

ELSEWHERE = "http://127.0.0.1:1"


class Advising(envhub.Env):
    recommended: ClassVar = {
        "warm_start": True,
        "warm_started": {"compact": True},
        "max_tokens": 4,
        "lora_rank": 4,
        "constrained": {"lora_rank": 32},
    }

    def start(self, task):
        return "Go"

    def respond(self, message):
        return envhub.Step(done=True)


def resolved(given, kind=TrainConfig, env=Advising):
    with Store() as store:
        return resolve_settings(kind, env, given, store).config


@pytest.mark.parametrize(
    ("given", "is_compact"),
    [
        ({}, True),
        ({"warm_start": False}, False),
        ({"steps": 0}, False),
        ({"steps": 1}, False),
        ({"server": ELSEWHERE}, False),
        ({"teacher": "a/model"}, False),
    ],
)
def test_settings_for_a_warm_start_hold_only_in_a_run_that_begins_with_one(given, is_compact):
    assert resolved(given).compact is is_compact


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (True, 32)),
        ({"lora_rank": 2, "max_tokens": 4}, (True, 2)),
        ({"constrain": False}, (False, 4)),
        ({"vllm_url": ELSEWHERE, "constrain": True}, (True, 32)),
    ],
)
def test_settings_for_a_grammar_hold_only_within_one(given, expected, caplog):
    config = resolved(given)
    assert (config.constrain, config.lora_rank) == expected
    assert not caplog.text


def test_sft_takes_neither_table():
    config = resolved({}, SftConfig)
    assert (config.lora_rank, config.constrain, config.compact) == (4, False, False)


@pytest.mark.parametrize(
    ("given", "env", "doubt"),
    [
        ({"vllm_url": ELSEWHERE}, "tic-tac-toe", "your server"),
        ({"server": ELSEWHERE}, "tic-tac-toe", "your server"),
        ({"max_tokens": 64}, "tic-tac-toe", "longer replies"),
        ({}, lambda: envhub.make("tic-tac-toe"), "the function"),
    ],
)
def test_a_grammar_that_might_not_suit_is_left_off_with_a_warning(given, env, doubt, caplog):
    config = resolved(given, env=env)
    assert (config.constrain, config.lora_rank, config.natural_after) == (False, 8, 20)
    assert doubt in caplog.text and "-o constrain=true" in caplog.text


@pytest.mark.parametrize("constrain", [True, False])
def test_a_run_that_starts_from_another_has_a_grammar_if_that_had(constrain, tiny_model, cli, caplog):
    small = ["--steps", 0, "-n", 1, "-o", f"constrain={str(constrain).lower()}"]
    code, out, _ = cli("train", "tic-tac-toe", "--model", tiny_model, "--run", "first", *small)
    assert code == 0 and ("--constrain" in out) is constrain
    config = resolved({"model": "run:first", "vllm_url": ELSEWHERE}, env="tic-tac-toe")
    assert (config.constrain, config.natural_after) == (constrain, 0 if constrain else 20)
    assert "grammar" not in caplog.text
