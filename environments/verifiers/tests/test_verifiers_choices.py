"""What the bridge decides before verifiers is installed."""

import os

import pytest
from packaging.requirements import Requirement

from envhub_verifiers import pins, prime
from envhub_verifiers.players import bracketed_options
from envhub_verifiers.settings import Settings


@pytest.mark.parametrize(
    ("source", "requirement", "version"),
    [
        ("class Quiz: ...", "verifiers", "0.4.0"),
        ("class Quiz: ...", "verifiers<0.4", "0.3.1"),
        ("import os\ndef load_environment(size=3): ...", "verifiers>=0.1.4", "0.3.1"),
        ("class Quiz: ...", "verifiers>=0.4.1", None),
    ],
)
def test_the_version_suits_the_packages_api_and_its_requirement(tmp_path, source, requirement, version):
    (tmp_path / "quiz.py").write_text(source)
    assert pins(tmp_path, [Requirement(requirement)]).get("verifiers") == version


def test_primes_names_neither_resolve_nor_go_to_a_proxy(monkeypatch):
    hooks = []
    monkeypatch.setattr("sys.addaudithook", hooks.append)
    monkeypatch.setattr("os.environ", {"NO_PROXY": "intranet"})
    prime.turn_off("off"), prime.turn_off("off")
    [hook] = hooks
    assert os.environ["NO_PROXY"] == "intranet,127.0.0.1,pinference.ai,primeintellect.ai"
    for host in ("127.0.0.1", None, "notpinference.ai"):
        hook("socket.getaddrinfo", (host, 443))
    for host in ("api.pinference.ai", b"API.primeintellect.ai."):
        with pytest.raises(PermissionError), pytest.warns(UserWarning, match="turns Prime's endpoint"):
            hook("socket.getaddrinfo", (host, 443))


def test_args_may_name_a_keys_variable_but_hold_no_key():
    Settings(args={"judge_api_key_var": "OPENAI_API_KEY", "api_key": "EMPTY", "stop_token": "<|endoftext|>"})
    with pytest.raises(ValueError, match="may hold no key"):
        Settings(args={"judge": {"judge_api_key": "sk-0123456789"}})


def test_a_random_seat_picks_among_the_last_options_and_not_earlier_moves():
    assert bracketed_options("They chose [bet]. Now: [fold] or [call]. Good luck!") == ["[fold]", "[call]"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["info", "verifiers:no-such-quiz"], "Run `envhub install verifiers:no-such-quiz`"),
        (["info", "verifiers:a b"], "neither a package's name nor a folder"),
        (["info", "verifiers:./missing"], "There is no file or folder"),
        (["install", "verifiers:no-such-quiz"], "add --yes"),
        (["install", "verifiers:./quiz"], "needs no install"),
        (["install", "openenv:127.0.0.1:1"], "needs no install"),
    ],
)
def test_nothing_is_fetched_unasked(cli, home, arguments, cause):
    code, _, err = cli(*arguments)
    assert code == 2 and cause in err and not list(home.glob("packages/*"))
