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
        "sft": {"compact": True},
        "constrain": True,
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
    [({}, True), ({"warm_start": False}, False), ({"steps": 1}, False), ({"server": ELSEWHERE}, False)],
)
def test_prompts_that_are_compact_for_imitation_are_so_only_in_a_run_that_begins_with_it(given, is_compact):
    assert resolved(given).compact is is_compact


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (True, 32)),
        ({"lora_rank": 2}, (True, 2)),
        ({"constrain": False}, (False, 4)),
        ({"vllm_url": ELSEWHERE, "constrain": True}, (True, 32)),
    ],
)
def test_settings_for_a_grammar_hold_only_within_one(given, expected, caplog):
    config = resolved(given)
    assert (config.constrain, config.lora_rank) == expected
    assert not caplog.text


def test_sft_takes_no_settings_that_are_for_rl_within_a_grammar():
    assert resolved({}, SftConfig).lora_rank == 4


@pytest.mark.parametrize("setting", ["vllm_url", "server"])
def test_a_server_that_the_user_started_needs_no_new_flags_for_tic_tac_toe(setting, caplog):
    config = resolved({setting: ELSEWHERE}, env="tic-tac-toe")
    assert (config.constrain, config.lora_rank, config.natural_after) == (False, 8, 20)
    assert "give -o constrain=true" in caplog.text
