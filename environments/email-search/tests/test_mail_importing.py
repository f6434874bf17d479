import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from mailboxes import CORPUS, JANE, RAJ, all_mail, archive, mbox, message, saved, version

import envhub
from envhub_email_search.mail import reading
from envhub_email_search.mail.importing import add_messages, import_source
from envhub_email_search.mail.index import MailIndex
from envhub_email_search.mail.owners import Usage, infer


@pytest.fixture
def source(tmp_path):
    return archive(tmp_path / "enron.tar.gz", CORPUS)


@pytest.fixture
def file(source, tmp_path):
    import_source(source, tmp_path / "index.sqlite")
    return tmp_path / "index.sqlite"


def test_importing_again_adds_only_what_is_new(source, file, tmp_path):
    before = version(file)
    again = import_source(source, file)
    assert (again.indexed, again.duplicates, version(file)) == (0, 5, before)
    more = import_source(archive(tmp_path / "more.tgz", CORPUS | {"maildir/doe-j/inbox/3.": message()}), file)
    assert (more.indexed, more.duplicates) == (1, 5)
    assert version(file) != before


def test_every_copys_message_id_resolves_to_the_one_mail(file):
    with MailIndex(file) as index:
        assert [index.read(None, one).message_id for one in ("<1@x>", "<4@x>", " 4@x ")] == ["<1@x>"] * 3


def test_the_same_words_to_other_people_are_another_mail(tmp_path):
    report = add_messages(tmp_path / "index", "all", [], [message(to=JANE), message(to=RAJ)])
    assert (report.indexed, report.duplicates) == (2, 0)


def test_mails_that_share_a_message_id_or_have_none_each_get_their_own(tmp_path):
    raws = [message("A", message_id="<same@x>"), message("B", message_id="<same@x>"), message("C")]
    add_messages(tmp_path / "index", "all", [], raws)
    with MailIndex(tmp_path / "index") as index:
        ids = {mail.subject: mail.message_id for mail in index.mails(None)}
        assert [index.read(None, ids[subject]).subject for subject in "ABC"] == list("ABC")
    assert "<same@x>" in ids.values()


def test_a_later_copy_makes_a_mail_searchable_in_its_mailbox_too(file):
    add_messages(file, "archive", [], [CORPUS["maildir/roe-r/inbox/1."]])
    with MailIndex(file) as index:
        assert [len(index.search(inbox, ["secret"])) for inbox in index.inboxes()] == [1, 0, 1]
        assert len(index.search(None, ["secret"])) == 1


def test_a_long_message_is_kept_whole_and_searchable_to_its_end(tmp_path):
    body = "filler words " * 50_000 + "zebra"
    add_messages(tmp_path / "index", "all", [], [message(body=body)])
    with MailIndex(tmp_path / "index") as index:
        [hit] = index.search(None, ["zebra"], snippet_words=3)
        assert (hit.snippet, index.read(None, hit.id).body) == ("…filler words zebra", body)


def test_an_interrupted_import_leaves_the_index_as_it_was(file):
    def interrupted():
        yield from (message(f"New {number}") for number in range(250))
        raise KeyboardInterrupt

    before = file.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        add_messages(file, "doe-j", [], interrupted())
    assert file.read_bytes() == before
    assert list(file.parent.glob("*.partial")) == []


def test_a_killed_import_leaves_the_index_as_it_was_and_the_next_one_works(file):
    script = """import os, signal, sys
from envhub_email_search.mail.importing import add_messages
def killed():
    yield from (b"Subject: %d" % number for number in range(250))
    os.kill(os.getpid(), signal.SIGKILL)
add_messages(sys.argv[1], "doe-j", [], killed())"""
    before = file.read_bytes()
    done = subprocess.run(
        [sys.executable, "-c", script, file], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    assert (done.returncode, file.read_bytes()) == (-signal.SIGKILL, before)
    add_messages(file, "doe-j", [], [message()])
    assert len(all_mail(file)) == 5


def test_an_open_index_keeps_its_mail_while_another_import_lands(file):
    with MailIndex(file) as index:
        add_messages(file, "doe-j", [], [message()])
        assert (len(index.search(None, [])), len(all_mail(file))) == (4, 5)


def test_a_second_import_at_the_same_time_is_refused(source, file):
    def meanwhile():
        with pytest.raises(envhub.InputError, match="Another import is writing"):
            import_source(source, file)
        yield message()

    assert add_messages(file, "doe-j", [], meanwhile()).indexed == 1


def test_the_second_process_reads_the_same_mail_and_reports_the_same_damage(source, file, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(reading, "_batches", None)  # So that only the other process can read.
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    import_source(source, tmp_path / "other")
    assert version(tmp_path / "other") == version(file)
    with pytest.raises(envhub.InputError, match="cut short"):
        import_source(saved(source, source.read_bytes()[:-20]), file)
    monkeypatch.setattr(reading, "_CHILD", "raise SystemExit(1)")
    with pytest.raises(envhub.EnvhubError, match="stopped early"):
        import_source(source, file)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 99", "format 99.*Upgrade envhub"), ("PRAGMA application_id = 0", "not a mail index")],
)
def test_a_newer_index_or_another_database_is_refused_and_untouched(statement, cause, source, file):
    with closing(sqlite3.connect(file)) as database:
        database.execute(statement)
    before = file.read_bytes()
    for use in (MailIndex, lambda index: import_source(source, index)):
        with pytest.raises(envhub.InputError, match=cause):
            use(file)
    assert file.read_bytes() == before


def test_a_source_given_as_the_index_is_not_overwritten(source):
    before = source.read_bytes()
    with pytest.raises(envhub.InputError, match="not a mail index"):
        import_source(source, source)
    assert source.read_bytes() == before


def test_a_new_index_is_private_to_its_user(file):
    assert file.stat().st_mode & 0o077 == 0


def test_given_addresses_replace_the_guess_and_outlast_later_imports(source, file):
    before = version(file)
    import_source(source, file, owner=["Doe-J=JD@home.org, jd@work.org"])
    assert import_source(source, file).owners == {"doe-j": ("jd@home.org", "jd@work.org"), "roe-r": (RAJ,)}
    assert version(file) != before


def test_files_of_one_name_with_different_owners_stay_apart(tmp_path):
    for owner in (JANE, RAJ):
        source = saved(tmp_path / owner / "Inbox.mbox", mbox([message(owner, to="list@example.com")]))
        import_source(source, tmp_path / "index", owner=[owner])
    with MailIndex(tmp_path / "index") as index:
        assert [mail.subject for mail in index.mails(index.inbox(JANE))] == [JANE]


@pytest.mark.parametrize(
    ("owner", "cause"), [("jane", "not an email address"), (JANE, "2 mailboxes"), (f"poe-e={JANE}", "no such mailbox")]
)
def test_an_unclear_owner_is_refused(owner, cause, source, file):
    before = version(file)
    with pytest.raises(envhub.InputError, match=cause):
        import_source(source, file, owner=[owner])
    assert version(file) == before


def used(address, received=0, sent=0, filed_as_sent=0):
    return Usage(address, received + sent + filed_as_sent, received, sent + filed_as_sent, filed_as_sent)


@pytest.mark.parametrize(
    ("mailbox", "usages", "owner"),
    [
        ("doe-j", [used("aide@x", 9, 0, 60), used("jdoe@x", 50), used("jane.doe@x", 30)], ["jane.doe@x", "jdoe@x"]),
        ("doe-j", [used("jane.doe@x", 80), used("john.doe@x", 9), used("jane.doe@y", 9)], ["jane.doe@x"]),
        ("doe-j", [used("jane.doe@x", 80), used("jdoe@x", 1, 9), used("m..doe@x", 9)], ["jane.doe@x"]),
        ("doe-j", [used("jane.doe@x", 80), used("m..doe@x", 5, 0, 9)], ["jane.doe@x", "m..doe@x"]),
        ("dough-j", [used("jane.doe@x", 50, 0, 20), used("raj@x", 20)], ["jane.doe@x"]),
        ("inbox", [used("me@x", 70, 10), used("raj@x", 10, 20)], ["me@x"]),
        ("inbox", [used("list@x", 100), used("raj@x", 0, 20)], []),
        ("inbox", [used("news@x", 0, 90), used("me@x", 10)], []),
        ("inbox", [used("me@x", 50, 50), used("raj@x", 50, 50)], []),
        ("inbox", [used("aide@x", 5, 0, 40), used("me@x", 55)], []),
    ],
    ids=[
        *("an assistant", "namesakes", "strangers", "a middle initial", "a misspelt mailbox"),
        *("a clear owner", "a list", "a newsletter", "two correspondents", "an unnamed boss"),
    ],
)
def test_an_owner_is_inferred_only_on_clear_evidence(mailbox, usages, owner):
    assert infer(mailbox, usages, 100) == owner
