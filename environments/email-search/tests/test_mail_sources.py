import csv
import gzip
import os
import zipfile
from datetime import UTC, datetime

import pyarrow
import pyarrow.parquet
import pytest
from mailboxes import CORPUS, JANE, RAJ, all_mail, archive, folder, kaggle_csv, mbox, message, saved, version

import envhub
from envhub_email_search.mail.importing import import_source
from envhub_email_search.mail.index import MailIndex

CSV = kaggle_csv(CORPUS)
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    import_source(archive(root / "enron.tar.gz", CORPUS), root / "index")
    return root / "index"


def zipped(file, files):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as out:
        for name, raw in files.items():
            out.writestr(name, raw)
    return file


def parquet(file, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file


def test_the_corpus_layout_gives_mailboxes_and_owners(clean):
    with MailIndex(clean) as index:
        held = {(one.name, one.addresses): [mail.subject for mail in index.mails(one)] for one in index.inboxes()}
    assert held == {("doe-j", (JANE,)): ["Budget", "Lunch", "Offer"], ("roe-r", (RAJ,)): ["Budget", "Salary"]}
    assert all_mail(clean)[0].body == 'A "café", then\n\nFrom here on.'


@pytest.mark.parametrize(
    "source",
    [
        lambda root: folder(root / "unpacked", CORPUS),
        lambda root: folder(root, CORPUS) / "maildir",
        lambda root: (folder(root, CORPUS) / "maildir").rename(root / "renamed"),
        lambda root: folder(root / "windows", {name.rstrip("."): raw for name, raw in CORPUS.items()}),
        lambda root: archive(root / "backwards.tar", dict(reversed(CORPUS.items())), ""),
        lambda root: archive(root / "a.tar.bz2", {f"./{name}": raw for name, raw in CORPUS.items()}, "bz2"),
        lambda root: archive(root / "A.TXZ", CORPUS, "xz"),
        lambda root: zipped(root / "a.zip", CORPUS),
        lambda root: zipped(root / "kaggle.zip", {"emails.csv": CSV}),
        lambda root: saved(root / "emails.csv.gz", gzip.compress(CSV.encode())),
        lambda root: parquet(root / "a.parquet", [{"file": name, "message": raw} for name, raw in CORPUS.items()]),
    ],
)
def test_every_packaging_of_the_corpus_gives_the_same_index(source, clean, tmp_path):
    report = import_source(source(tmp_path), tmp_path / "index")
    assert (report.read, report.indexed, report.duplicates, report.skipped) == (5, 4, 1, [])
    assert version(tmp_path / "index") == version(clean)


def test_mailboxes_imported_one_by_one_give_the_same_index(clean, tmp_path):
    for name in ("roe-r", "doe-j"):
        import_source(folder(tmp_path, CORPUS) / "maildir" / name, tmp_path / "index")
    assert version(tmp_path / "index") == version(clean)


@pytest.mark.parametrize(
    "content",
    [
        *(save(CSV) for save in SAVED_AS.values()),
        kaggle_csv(CORPUS, (" File", "MESSAGE "), delimiter=";").encode(),
        kaggle_csv(CORPUS, delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
        b"sep=|\n" + kaggle_csv(CORPUS, delimiter="|").encode(),
        f"Exported mail,\n,\n{CSV},\n".encode(),
        CSV.replace("/", "\\").encode(),
    ],
    ids=[*SAVED_AS, "semicolons", "tabs", "hint", "title and empty rows", "backslashes"],
)
def test_a_csv_reads_the_same_however_it_was_saved(content, clean, tmp_path):
    assert import_source(saved(tmp_path / "EMAILS.CSV", content), tmp_path / "index").skipped == []
    assert version(tmp_path / "index") == version(clean)


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_an_mbox_and_eml_files_read_the_same_however_they_were_saved(save, clean, tmp_path):
    import_source(saved(tmp_path / "Inbox", save(mbox(CORPUS.values()).decode())), tmp_path / "a")
    files = {f"{number}.EML": save(raw.decode()) for number, raw in enumerate(CORPUS.values())}
    import_source(folder(tmp_path / "saved", files), tmp_path / "b")
    assert all_mail(tmp_path / "a") == all_mail(tmp_path / "b") == all_mail(clean)


def test_an_unescaped_from_in_a_body_does_not_start_a_message(tmp_path):
    body = "Hi\n\nFrom 9:00 to 10:00 we meet.\nBring tea.\n\nFrom what I hear\nNote: it is late."
    content = b"From - Mon Mar 01 12:00:00 2021\n" + message(body=body) + mbox([message("Second", day=2)])
    import_source(saved(tmp_path / "a.mbox", content), tmp_path / "index")
    assert [mail.body for mail in all_mail(tmp_path / "index")] == [body, "Some text."]


def test_a_takeout_zip_is_read_and_its_sent_label_names_the_owner(tmp_path):
    mails = [message(sender=JANE, to=RAJ, x_gmail_labels="Archived,Sent"), message(sender=RAJ, to=JANE, day=2)]
    files = {"Takeout/Mail/All mail.mbox": mbox(mails), "Takeout/archive_browser.html": "<html>"}
    report = import_source(zipped(tmp_path / "takeout.zip", files), tmp_path / "index")
    assert (report.indexed, report.owners) == (2, {"takeout": (JANE,)})
    assert [one.name for one in report.skipped] == ["Takeout/archive_browser.html"]


def test_a_maildir_is_one_mailbox_without_its_bookkeeping(tmp_path):
    files = {
        "cur/1614600000.1.host": message(sender=RAJ, to=JANE),
        "new/2": message(sender=RAJ, to=JANE, day=2),
        ".Sent/cur/3": message(sender=JANE, to=RAJ, day=3),
        "tmp/4": message("Half delivered"),
        "dovecot-uidlist": b"3 V1 N4",
        ".DS_Store": b"\0\0",
    }
    report = import_source(folder(tmp_path / "maildir", files), tmp_path / "index")
    assert (report.read, report.indexed, report.owners) == (3, 3, {"maildir": (JANE,)})


def test_parsed_rows_give_the_same_index_as_the_raw_mail(clean, tmp_path):
    with MailIndex(clean) as index:
        mails = {name: index.read(None, f"<{number}@x>") for number, name in enumerate(CORPUS, 1)}
    rows = [
        {"message_id": f"<{number}@x>", "subject": mail.subject, "from": mail.sender, "to": list(mail.to)}
        | {"cc": [""], "bcc": None, "body": mail.body, "file_name": name.removeprefix("maildir/")}
        | {"date": datetime.fromisoformat(mail.date).replace(tzinfo=UTC)}
        for number, (name, mail) in enumerate(mails.items(), 1)
    ]
    import_source(parquet(tmp_path / "train.parquet", rows), tmp_path / "index")
    assert version(tmp_path / "index") == version(clean)


def test_what_cannot_be_read_is_counted_and_named(tmp_path):
    files = {
        "good.eml": message(),
        "empty.eml": b"",
        "inner.zip": b"PK\x03\x04",
        "old.pst": b"!BDN",
        "people.csv": b"name,age\nann,3\n",
        "rows.csv": b'file,message\na,"Subject: Kept"\nb,junk\nc,"Subject: Never closed',
        "table.parquet": b"PAR1 cut short",
    }
    root = folder(tmp_path / "mail", files)
    (root / "gone.eml").symlink_to("nowhere")
    os.mkfifo(root / "pipe")
    report = import_source(root, tmp_path / "index")
    expected = {
        "empty.eml": "empty",
        "gone.eml": "broken link",
        "inner.zip": "archive",
        "old.pst": "Outlook",
        "people.csv": "no message column",
        "pipe": "special file",
        "rows.csv, row 3 (b)": "not a mail message",
        "rows.csv": "not valid CSV from row 4",
        "table.parquet": "Parquet",
    }
    assert (report.read, report.indexed, [one.name for one in report.skipped]) == (11, 2, list(expected))
    assert [one for one in report.skipped if expected[one.name] not in one.reason] == []


@pytest.mark.parametrize(
    ("compression", "damage"),
    [
        ("gz", lambda data: data[: len(data) // 2]),
        ("gz", lambda data: data[:-8] + bytes(8)),
        ("", lambda data: data[:2048]),
        ("", lambda data: data[:1600]),
        ("", lambda data: data[:1024] + b"?" * 512 + data[1536:]),
    ],
    ids=["cut", "checksum", "cut between files", "cut inside a file", "bad header"],
)
def test_a_damaged_archive_is_refused_whole(compression, damage, tmp_path):
    file = archive(tmp_path / "mail.tar", CORPUS, compression)
    with pytest.raises(envhub.InputError, match="damaged or cut short"):
        import_source(saved(file, damage(file.read_bytes())), tmp_path / "index")
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda root: root / "absent.mbox", "no file or folder"),
        (lambda root: "x" * 5000, "no file or folder"),
        (lambda root: " ", "cannot be empty"),
        (lambda root: root, "Found no mail"),
        (lambda root: saved(root / "notes.txt", b"Just notes"), "notes.txt: it is not a mail message"),
    ],
)
def test_a_source_with_no_mail_is_an_error_and_leaves_no_index(source, cause, tmp_path):
    with pytest.raises(envhub.InputError, match=cause):
        import_source(source(tmp_path), tmp_path / "index")
    assert not (tmp_path / "index").exists()
