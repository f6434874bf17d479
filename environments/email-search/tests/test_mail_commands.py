import json

import pytest
from mailboxes import CORPUS, JANE, archive, message, saved

from envhub.cli.app import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ENVHUB_HOME", str(tmp_path / "home"))

    def run(*arguments):
        return main(["email-search", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def source(tmp_path):
    return archive(tmp_path / "enron.tar.gz", CORPUS | {"maildir/doe-j/inbox/9.": b""})


def test_import_prints_one_json_document_and_names_what_it_skipped(run, source):
    code, out, err = run("import", source, "--json")
    report = json.loads(out)
    assert (code, [report[key] for key in ("read", "indexed", "duplicates", "skipped")]) == (0, [6, 4, 1, 1])
    assert report["skipped_messages"] == [{"name": "maildir/doe-j/inbox/9.", "reason": "it is empty"}]
    assert "Importing" in err and "Skipped maildir/doe-j/inbox/9.: it is empty." in err


def test_import_says_whose_mail_it_is_or_how_to_tell_it(run, tmp_path):
    file = saved(tmp_path / "one.eml", message())
    assert "--owner one=ADDRESS" in run("import", file)[1]
    assert f"one: {JANE}\nRead 1: 0 indexed, 1 duplicates" in run("import", file, "--owner", f"one={JANE}")[1]


def test_search_finds_imported_mail_within_an_inbox(run, source):
    run("import", source)
    [hit] = json.loads(run("search", "secrets", "raise", "--json")[1])["hits"]
    shown = [hit[key] for key in ("message_id", "subject", "date", "snippet")]
    assert shown == ["<5@x>", "Salary", "2021-03-04 12:00:00", "A secret raise."]
    assert run("search", "secret", "--inbox", JANE)[:2] == (0, "No results.\n")
    hits = json.loads(run("search", "--to", JANE, "--after", "2021-3-2", "--json")[1])["hits"]
    assert [hit["subject"] for hit in hits] == ["Lunch"]


def test_mail_cannot_drive_the_terminal(run, tmp_path):
    file = saved(tmp_path / "a.eml", message("[bold]Hi[/x] \x1b[2J", "word \x1b]0;title\x07"))
    run("import", file, "--index", tmp_path / "other")
    out = run("search", "word", "--index", tmp_path / "other")[1]
    assert "[bold]Hi[/x] \\x1b[2J" in out and "\x1b" not in out and "\x07" not in out


def test_with_nothing_imported_search_says_that_the_mail_is_synthetic(run):
    code, out, err = run("search", "-n", "2", "--json")
    assert (code, len(json.loads(out)["hits"]), json.loads(out)["synthetic"]) == (0, 2, True)
    assert "synthetic" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["import", "absent.mbox"], "no file or folder"),
        (["search", "--index", "absent.sqlite"], "no mail index"),
        (["search", "--inbox", "nobody@example.com"], "doe-j, roe-r"),
        (["search", "--before", "soon"], "not a date"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause(arguments, cause, run, source):
    run("import", source)
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert cause in " ".join(err.split())
