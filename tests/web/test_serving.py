import socket

import pytest

from envhub.web.guards import names_this_server


@pytest.mark.parametrize("host", ["127.0.0.1:8470", "localhost", "LOCALHOST:9000", "[::1]:8470"])
def test_it_answers_to_this_machines_own_names(client, host):
    assert client.get("/runs", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("host", ["site.example", "localhost.site.example", "127.0.0.1@site.example", "192.0.2.1", ""])
def test_it_refuses_any_other_host_header(client, sample, host):
    answer = client.get("/runs", headers={"host": host})
    assert answer.status_code == 403 and "warm-up" not in answer.text


def test_on_a_network_it_answers_to_addresses_and_still_not_to_strange_names():
    assert names_this_server("192.0.2.1:8470", listening_on="0.0.0.0")
    assert not names_this_server("site.example:8470", listening_on="0.0.0.0")


@pytest.mark.parametrize("address", ["/", "/missing", "/icon.svg", "/leaderboard.json"])
def test_every_answer_forbids_outside_and_inline_content(client, address):
    headers = client.get(address).headers
    policy = headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    assert headers["x-content-type-options"] == "nosniff"


def test_it_only_reads(client, sample):
    assert [client.request(method, "/runs/first").status_code for method in ("POST", "DELETE")] == [405, 405]


def test_the_command_listens_on_loopback_and_prints_its_address(cli, monkeypatch):
    places = []
    monkeypatch.setattr("uvicorn.Server.run", lambda _, sockets: places.append(sockets[0].getsockname()))
    code, out, err = cli("ui", "--port", 0)
    [(host, port)] = places
    assert (code, host, err) == (0, "127.0.0.1", "") and f"http://127.0.0.1:{port}" in out


def test_a_port_in_use_is_one_line_with_the_cure(cli):
    with socket.create_server(("127.0.0.1", 0)) as held:
        code, _, err = cli("ui", "--port", held.getsockname()[1])
    assert code == 1 and "--port" in err and len(err.splitlines()) == 1


@pytest.mark.parametrize("arguments", [["--transcripts"], ["--export", ""], ["--host", " "], ["--port", "70000"]])
def test_bad_options_exit_with_2(cli, arguments):
    assert cli("ui", *arguments)[0] == 2


def test_a_damaged_store_is_explained(client, home):
    home.mkdir()
    (home / "store.sqlite").write_text("not a database" * 100)
    answer = client.get("/runs")
    assert answer.status_code == 500 and "Cannot use the store" in answer.text
