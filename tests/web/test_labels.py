"""From `Env.labels()` to every page and file that shows one of its scores."""

import re

import pytest

import envhub
from envhub.store.database import Store
from web.reading import parse, read
from web.sample import LABEL, add_run, add_supervised_run, first_free

DOWNLOADS = ("leaderboard.md", "leaderboard.csv", "leaderboard.json")


@pytest.fixture
def result(monkeypatch):
    """Of a labelled tic-tac-toe, because only an environment in the catalogue has a page of its own."""
    monkeypatch.setattr(type(envhub.make("tic-tac-toe").unwrapped), "labels", lambda self: [LABEL])
    return envhub.evaluate("tic-tac-toe", ["random", first_free], n=2, rollouts=2, timed=5, progress=False).results[0]


def has_scores(page):
    return bool(re.search(r"\b\d\.\d{3}\b", " ".join(page.texts("b") + page.texts("td"))))


def test_every_served_page_with_a_score_has_its_label(client, result):
    with Store() as store:
        add_run(store, "rl", steps=1, labels=[LABEL])
        add_supervised_run(store, "sft", labels=[LABEL])
    waiting, seen = {"/", "/overlay?run=rl&run=sft"}, set()
    while waiting:
        seen.add(address := waiting.pop())
        page = read(client, address)
        assert address == "/" or LABEL in page.texts(".badge"), address
        links = {one.partition("#")[0] for one in page.addresses() if one.startswith("/")}
        waiting |= {one for one in links if not re.search(r"\.[a-z]+($|\?)|^/environments/(?!tic-tac-toe)", one)} - seen
    kinds = {re.match(r"/[a-z]*", address)[0] for address in seen}
    assert kinds == {"/", "/environments", "/leaderboard", "/results", "/runs", "/overlay", "/episodes", "/group"}
    assert {"/runs/sft/tasks", "/runs/rl/tasks/0?before=0&after=1"} <= seen
    assert all(LABEL in client.get(f"/{name}").text for name in DOWNLOADS)


def test_every_exported_page_with_a_score_has_its_label(cli, result, tmp_path):
    site = tmp_path / "site"
    assert cli("ui", "--export", site, "--transcripts")[0] == 0
    pages = {path.stem: parse(path.read_text()) for path in site.glob("*.html")}
    scored = {name: page for name, page in pages.items() if has_scores(page)}
    kinds = {name.partition("-")[0] for name in scored}
    assert kinds == {"environment", "leaderboard", "result", "episodes", "episode", "group", "failures"}
    assert [name for name, page in scored.items() if LABEL not in page.texts(".badge")] == []
    assert all(LABEL in (site / name).read_text() for name in DOWNLOADS)


def test_where_environments_mix_a_label_stands_by_its_own_scores_only(client, sample):
    page = read(client, "/leaderboard")
    assert [LABEL in text for text in page.texts("h2")[:2]] == [True, False]
    assert [LABEL in text for text in page.texts("figcaption")] == [True, True, False, False]
    assert [LABEL in heading for heading in page.table(-1)[0]] == [False, True, False]
    assert [row["Run"].split()[0] for row in read(client, "/runs").table() if LABEL in row["Run"]] == ["first"]
    owners = [row["Run or result"] for row in read(client, "/episodes?phase=held-out").table()]
    assert {owner.split()[0] for owner in owners if LABEL in owner} == {"first"}
