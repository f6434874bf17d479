import json
import threading

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import envhub
from envhub.hosting.protocol import MAX_MESSAGE_BYTES
from hosts import in_thread
from toy_envs import Sums

KEY = "a-key-of-twenty-chars"


def session(url, **options):
    return connect(f"ws{url[4:]}/ws", proxy=None, **options)


def ask(socket, kind, **data):
    socket.send(json.dumps({"type": kind, "data": data}))
    return json.loads(socket.recv(10))["data"]


def get(url, **headers):
    with httpx.Client(trust_env=False, verify=False) as client:
        return client.get(url, headers=headers)


@pytest.fixture(scope="module")
def sums():
    with in_thread(Sums) as url:
        yield url


def test_a_client_lists_tools_calls_one_and_answers(sums):
    with session(sums) as socket:
        first = ask(socket, "reset", task="q4", seed=1)
        assert first["observation"]["messages"][-1] == {"role": "user", "content": "What is 4 + 3?"}
        assert (first["reward"], first["done"]) == (None, False)
        assert [tool["name"] for tool in ask(socket, "step", type="list_tools")["observation"]["tools"]] == ["add"]
        called = ask(socket, "step", type="call_tool", tool_name="add", arguments={"a": 4, "b": 3})
        assert called["observation"]["result"] == "7"
        last = ask(socket, "step", message=7)
        assert (last["reward"], last["done"], last["metadata"]["explanation"]["expected"]) == (1, True, "7")
        assert ask(socket, "state") == {
            "episode_id": "q4/1",
            "step_count": 2,
            "task": "q4",
            "split": "train",
            "seed": 1,
        }


@pytest.mark.parametrize(
    ("raw", "code", "cause"),
    [
        ("{", "INVALID_JSON", "not valid JSON"),
        pytest.param("[" * 5000, "INVALID_JSON", "recursion", id="deep"),
        ("[]", "VALIDATION_ERROR", "looks like"),
        ('{"type": "jump"}', "UNKNOWN_TYPE", "'jump'"),
        ('{"type": "step", "data": {"message": "7"}}', "VALIDATION_ERROR", "Send reset first"),
        ('{"type": "step", "data": {"mesage": "7"}}', "VALIDATION_ERROR", "Did you mean 'message'?"),
        ('{"type": "reset", "data": {"seed": -1}}', "VALIDATION_ERROR", "seed"),
        ('{"type": "reset", "data": {"task": "q99"}}', "VALIDATION_ERROR", "Unknown task 'q99'"),
    ],
)
def test_a_bad_message_is_told_its_cause_and_the_session_goes_on(sums, raw, code, cause):
    with session(sums) as socket:
        socket.send(raw)
        error = json.loads(socket.recv(10))["data"]
        assert error["code"] == code and cause in error["message"]
        assert "observation" in ask(socket, "reset")


def test_a_message_over_the_limit_ends_its_session(sums):
    with session(sums) as socket, pytest.raises(ConnectionClosed):
        socket.send("x" * (MAX_MESSAGE_BYTES + 1))
        socket.recv(10)


def test_it_states_its_limits_and_names_its_tasks_without_their_contents(sums):
    declared = get(f"{sums}/envhub").json()
    assert declared["limits"] == {
        "max_sessions": 512,
        "idle_timeout": 1800,
        "env_timeout": 600,
        "max_message_bytes": 16 * 1024 * 1024,
    }
    assert len(declared["tasks"]) == 60 and all(task.keys() == {"id", "split"} for task in declared["tasks"])
    assert get(f"{sums}/schema").json()["action"]["required"] == ["message"]


def test_web_pages_and_other_host_names_are_refused(sums):
    with pytest.raises(InvalidStatus, match="403"), session(sums, origin="http://localhost:3000"):
        pass
    assert get(f"{sums}/metadata", host="shop.example").status_code == 403
    assert get(f"{sums}/metadata", **{"sec-fetch-site": "cross-site"}).status_code == 403


def test_with_keys_only_the_health_check_is_open(monkeypatch):
    with in_thread(Sums, keys={KEY: "ann"}) as url:
        assert [get(f"{url}/{route}").status_code for route in ("health", "schema", "envhub")] == [200, 401, 401]
        with pytest.raises(InvalidStatus, match="401"), session(url, additional_headers={"authorization": "Bearer x"}):
            pass
        with pytest.raises(envhub.InputError, match="Set OPENENV_API_KEY"):
            envhub.make(f"openenv:{url}")
        monkeypatch.setenv("OPENENV_API_KEY", KEY)
        with envhub.make(f"openenv:{url}") as env:
            assert env.reset(options={"task": "q1"})[0].messages[-1].text == "What is 1 + 3?"


def test_another_address_needs_keys(cli, monkeypatch):
    monkeypatch.delenv("ENVHUB_SERVER_KEYS", raising=False)
    code, _, err = cli("host", "tic-tac-toe", "--host", "0.0.0.0")
    assert code == 2 and "needs API keys" in err


def test_a_full_host_says_so_and_an_idle_session_gives_up_its_place():
    with in_thread(Sums, max_sessions=1, idle_timeout=0.5) as url, session(url) as idle:
        with session(url) as second:
            refusal = json.loads(second.recv(10))["data"]
        assert (refusal["code"], refusal["max_sessions"]) == ("CAPACITY_REACHED", 1)
        assert "idle for 0.5 s" in json.loads(idle.recv(10))["data"]["message"]
        with session(url) as third:
            assert "observation" in ask(third, "reset")


def test_a_crash_or_a_hang_is_an_error_for_that_session_alone():
    released = threading.Event()

    class Fragile(envhub.Env):
        def start(self, task):
            return "Go"

        def respond(self, message):
            if message.text == "hang":
                released.wait(30)
            return envhub.Step(rewards={"share": 1 / int(message.text)}, done=True)

    with in_thread(Fragile, env_timeout=0.5) as url, session(url) as hung, session(url) as other:
        ask(hung, "reset"), ask(other, "reset")
        assert ask(other, "step", message="0") == {
            "code": "EXECUTION_ERROR",
            "message": "ZeroDivisionError: division by zero",
        }
        assert "Send reset first" in ask(other, "step", message="2")["message"]
        assert "no answer in 0.5 s" in ask(hung, "step", message="hang")["message"]
        released.set()
        assert ask(other, "reset") and ask(other, "step", message="2")["reward"] == 0.5
