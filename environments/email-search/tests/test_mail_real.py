"""On real mail, which is not part of the repository."""

import pytest
from mailboxes import DATA, all_mail, needs_data

from envhub_email_search.mail.importing import import_source
from envhub_email_search.mail.index import MailIndex

pytestmark = needs_data
FORMATS = DATA / "mail-formats"


@pytest.mark.slow
def test_every_message_of_the_enron_sample_is_accounted_for(tmp_path):
    report = import_source(DATA / "enron" / "maildir-sample.tar.gz", tmp_path / "index")
    mails = all_mail(tmp_path / "index")
    assert (report.read, report.skipped, report.indexed) == (21_643, [], len(mails))
    # The count that comes with the sample.
    assert len({(mail.subject, mail.sender, mail.date, mail.body) for mail in mails}) == 14_434
    assert len({(mail.subject, mail.sender, mail.date, mail.body, mail.to, mail.cc) for mail in mails}) == len(mails)
    # An assistant wrote most of lay-k's sent mail, and two mailboxes misspell their owners.
    counts = {"lay-k": 2, "sanders-r": 3, "crandell-s": 1, "phanis-s": 1}
    assert {name: len(report.owners[name]) for name in counts} == counts
    assert all("lay@" in address for address in report.owners["lay-k"])
    with MailIndex(tmp_path / "index") as index:
        assert all(index.read(None, mail.message_id) == mail for mail in mails[::50])


def test_kaggles_rows_are_all_read(tmp_path):
    report = import_source(DATA / "enron" / "kaggle-sample.csv", tmp_path / "index")
    assert (report.read, report.skipped) == (103, [])
    assert "dasovich-j" in report.owners


def test_every_format_imports_with_readable_text(tmp_path):
    report = import_source(FORMATS, tmp_path / "index")
    files = [file for file in FORMATS.rglob("*") if file.is_file()]
    assert {one.name for one in report.skipped} == {
        file.relative_to(FORMATS).as_posix() for file in files if "LICENSE" in file.name
    }
    assert report.read == len(files) + 2  # The mbox holds three.
    for mail in all_mail(tmp_path / "index"):
        assert mail.subject or mail.body
        # One attachment's name has a byte that its declared charset lacks.
        text = f"{mail.sender_name} {mail.subject} {mail.body}".replace("Dij\ufffdat", "")
        assert [debris for debris in ("=?", "\ufffd", "=20", "<html", "<p>", "\x1b") if debris in text] == []


@pytest.mark.parametrize(
    ("name", "field", "word"),
    [
        ("multi_charset/japanese.eml", "subject", "まみむめも"),
        ("multi_charset/japanese.eml", "body", "かきくえこ"),
        ("multi_charset/japanese_attachment.eml", "body", "てすと.txt"),
        ("multi_charset/japanese_attachment_long_name.eml", "body", "かきくけこ.txt"),
        ("multi_charset/japanese_iso_2022.eml", "body", "すみません"),
        ("multi_charset/japanese_shift_jis.eml", "body", "テスト"),
        ("multi_charset/ks_c_5601-1987.eml", "body", "스티해"),
        ("plain_emails/raw_email.eml", "subject", "한국말"),
        ("plain_emails/raw_email.eml", "body", "이름"),
        ("plain_emails/raw_email_with_partially_quoted_subject.eml", "subject", "漢字"),
        ("attachment_emails/attachment_nonascii_filename.eml", "body", "ciële"),
        ("attachment_emails/attachment_with_quoted_filename.eml", "subject", "päring"),
        ("rfc6532/utf8_headers.eml", "subject", "Säying"),
    ],
)
def test_mail_that_is_not_in_english_is_decoded_and_found(name, field, word, tmp_path):
    import_source(FORMATS / "mikel-mail" / name, tmp_path / "index")
    with MailIndex(tmp_path / "index") as index:
        [hit] = index.search(None, [word])
        assert word in getattr(index.read(None, hit.id), field)
