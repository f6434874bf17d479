"""Both directions against the real openenv package, which gets a venv of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

import envhub
from envhub.sdk.messages import as_action
from hosts import in_thread
from toy_envs import calling

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
KEY = "a-key-of-twenty-chars"
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("openenv")


@pytest.fixture(scope="module")
def python(shared_home):
    subprocess.run([find_uv_bin(), "venv", "-q", "--no-project", "--python", sys.executable, shared_home], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "--python", shared_home, "openenv==0.10.0"], check=True)
    return shared_home / "bin" / "python"


@pytest.fixture(scope="module")
def servers(python):
    command = [python, HERE / "official_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | QUIET) as process:
        try:
            yield {name: f"openenv:{process.stdout.readline().strip()}" for name in ("ladder", "shout")}
        finally:
            process.kill()


def test_the_official_client_plays_our_environments_as_they_play_locally(python):
    plans, expected = [], []
    with in_thread("tic-tac-toe") as board, in_thread("email-search", keys={KEY: "ann"}) as mail:
        for name, url in (("tic-tac-toe", board), ("email-search", mail)):
            with envhub.make(name) as env:
                steps, actions = [(env.reset(seed=5)[0], None, False)], []
                while not steps[-1][2]:
                    action = as_action(env.expert(np.random.default_rng(0)), len(env.observation.messages))
                    actions.append({"message": action.to_openai()})
                    steps.append(env.step(action)[:3])
            plans.append([url, KEY, 5, actions])
            expected.append([[[one.to_openai() for one in seen.messages], *rest] for seen, *rest in steps])
        command = [python, HERE / "official_client.py"]
        out = subprocess.check_output(command, input=json.dumps(plans), text=True, env=os.environ | QUIET)
    assert json.loads(out) == expected and all(len(steps) > 2 for steps in expected)


def test_an_action_schema_becomes_one_tool_and_mistakes_go_back_to_the_model(servers):
    with envhub.make(servers["ladder"], reset={"top": 5}, hide=["height"]) as env:
        first = env.reset(seed=0)[0]
        assert (env.spec.id, env.replay, first.messages[-1].text) == ("openenv-ladder", "none", '{"top":5}')
        assert [(tool.name, list(tool.parameters["properties"])) for tool in first.tools] == [("act", ["rungs"])]
        assert first.tool_choice == "required"
        for reply, said in [
            (calling("act", {"rungs": 2}), '{"top":5}'),
            (calling("act", {"rungs": "many"}), "Error: rungs: Input should be a valid integer"),
            (calling("act", {"rungs": -1}), "Error: the ladder only goes up"),
            (calling("act", "{"), "Error: the arguments are not valid JSON"),
            (calling("fly", {}), "Error: there is no tool 'fly'"),
            ("I give up", "Call the tool act"),
        ]:
            seen, reward, done, _, _ = env.step(reply)
            assert seen.messages[-1].text.startswith(said) and (reward, done) == (0, False)
        _, reward, done, _, info = env.step(calling("act", {"rungs": 3}))
        assert (reward, done, info["metrics"]) == (1, True, {"tool_calls": 6, "tool_errors": 4})


@pytest.mark.parametrize(("keep", "reward"), [(False, -1), (True, 0)])
def test_running_out_of_turns_costs_unless_told_otherwise(servers, keep, reward):
    with envhub.make(servers["ladder"], max_turns=1, keep_reward_when_cut=keep) as env:
        env.reset(seed=0)
        assert env.step("Hm")[1:4] == (reward, False, True)


def test_a_total_below_min_reward_is_pointed_out(servers):
    with envhub.make(servers["ladder"], max_turns=1, min_reward=0.5) as env:
        env.reset(seed=0)
        with pytest.warns(UserWarning, match="--set min_reward"):
            env.step(calling("act", {"rungs": 1}))


def test_a_servers_tools_become_ours(servers):
    with envhub.make(servers["shout"]) as env:
        first = env.reset(seed=0)[0]
        assert "Shout hello." in first.messages[-1].text
        assert [(tool.name, tool.description) for tool in first.tools] == [("shout", "Say it loudly.")]
        assert env.step(calling("shout", {"text": "hello"}))[0].messages[-1].text == "HELLO"
        assert env.step(calling("shout", {}))[0].messages[-1].text.startswith("Error: ")
        assert env.step("Done")[1:3] == (0, True)


def test_eval_and_training_queue_for_a_server_with_one_session(servers, cli, tiny_model):
    scores = envhub.evaluate(servers["ladder"], lambda seen: calling("act", {"rungs": 1}), n=12, progress=False)
    assert (scores.results[0].reward, scores.results[0].scores.errors) == (1, 0)
    small = ("--steps", 1, "--groups", 1, "--group-size", 2, "-n", 2, "--max-tokens", 4, "--set", "max_turns=2")
    code, out, err = cli("train", servers["ladder"], "--model", tiny_model, *small, "--json")
    assert code == 0, err
    assert (json.loads(out)["steps"], json.loads(out)["after"]["errors"]) == (1, 0)
