"""The bridge against a server that tells too much, or fails."""

import json
import threading
import warnings

import pytest
from websockets.sync.server import serve

import envhub
from toy_envs import calling

SEEN = {"question": "Which?", "answer": 7, "metadata": {"rounds": [{"answer": 7, "hint": "odd", "turn": 1}]}}


def describe(connection, request):
    return None if request.path == "/ws" else connection.respond(200, '{"action": {"type": "object"}}')


def converse(connection):
    for request in map(json.loads, connection):
        if request["type"] == "reset":
            connection.send(json.dumps({"type": "observation", "data": {"observation": SEEN}}))
        elif request["type"] == "step" and request["data"] == {}:
            connection.send(
                json.dumps({"type": "error", "data": {"code": "EXECUTION_ERROR", "message": "No database\x1b[2J"}})
            )
        else:
            return


@pytest.fixture
def name():
    with serve(converse, "127.0.0.1", 0, process_request=describe) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"openenv:127.0.0.1:{server.socket.getsockname()[1]}"


def test_fields_are_hidden_at_any_depth_and_a_mistyped_one_is_pointed_out(name):
    with envhub.make(name, hide="answer, hint") as env:
        assert env.reset(seed=0)[0].messages[-1].text == '{"question":"Which?","metadata":{"rounds":[{"turn":1}]}}'
    with envhub.make(name, hide=["anwser"]) as env, pytest.warns(UserWarning, match="'anwser'.*'answer'"):
        env.reset(seed=0)


def test_a_key_among_the_stored_settings_is_refused(name, cli):
    code, _, err = cli("eval", name, "--model", "random", "--set", "reset.hf_token=hf_0123456789")
    assert code == 2 and "may hold no key" in err and "0123456789" not in err


def test_the_first_exception_is_quoted_and_a_hang_up_is_an_error(name):
    with envhub.make(name) as env, warnings.catch_warnings(record=True, action="always") as caught:
        env.reset(seed=0)
        env.step(calling("act", {})), env.step(calling("act", {}))
        assert sum("No database" in str(one.message) for one in caught) == 1
        assert not any("\x1b" in str(one.message) for one in caught)
        with pytest.raises(envhub.InfrastructureError, match="connection"):
            env.step(calling("act", {"number": 1}))
