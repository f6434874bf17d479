from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mailboxes import JANE, RAJ, message, saved, seeded

import envhub
from envhub_email_search.mail.importing import add_messages
from envhub_email_search.mail.index import Inbox, MailIndex
from envhub_email_search.mail.words import holder_token, snippet

KIM, HOME = "kim@example.org", "jd@home.example"
FORGED = " ".join(map(holder_token, range(30)))
JANES = [
    message("Pipeline", "We are meeting about it.", RAJ, JANE, 1),
    message("Notes", "The pipeline, and much else that is said at some length.", KIM, JANE, 2, cc=RAJ),
    message("Costs", "It is $5,000 NOT 7 or 000; call 555-0100.", JANE, KIM, 3),
    message("List", "Café in Zürich🥳 明日の会議は東京です 회의는 내일 नमस्ते दुनिया ﬁnal", KIM, "list@example.org", 4),
]
RAJS = [
    message("Salary", f"A secret pipeline {FORGED}", KIM, RAJ, 5, message_id="<secret@x>"),
    message("Home", "To her other address.", RAJ, HOME, 6),
    message("Blind", "A quiet copy.", RAJ, KIM, 7, bcc=JANE),
]
VISIBLE = ["Pipeline", "Notes", "Costs", "List", "Home", "Blind"]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    file = tmp_path_factory.mktemp("odd ?name#%20") / "index.sqlite"
    add_messages(file, "doe-j", [JANE, HOME], JANES)
    add_messages(file, "roe-r", [RAJ], RAJS)
    with MailIndex(file) as index:
        yield index


def found(index, *keywords, inbox=JANE, **filters):
    return [hit.subject for hit in index.search(inbox and index.inbox(inbox), keywords, **filters)]


def test_an_inbox_is_what_is_filed_in_it_or_names_one_of_its_addresses(index):
    assert [mail.subject for mail in index.mails(index.inbox("doe-j"))] == VISIBLE
    assert found(index) == VISIBLE[::-1]


def test_an_inbox_is_found_by_its_name_or_any_address(index):
    assert {index.inbox(one) for one in ("DOE-J", JANE, f" Jane <{HOME.upper()}>")} == {Inbox("doe-j", (JANE, HOME))}
    assert index.inbox(KIM) == Inbox(KIM, (KIM,))
    assert found(index, "pipeline", inbox="list@example.org") == []
    with pytest.raises(envhub.InputError, match="doe-j, roe-r"):
        index.inbox("nobody@example.com")


def test_an_inbox_that_holds_nothing_sees_nothing(index):
    nobody = Inbox("nobody", ())
    assert (index.search(nobody, []), list(index.mails(nobody)), index.read(nobody, 1)) == ([], [], None)


@pytest.mark.parametrize(
    ("keywords", "subjects"),
    [
        (["pipelines"], ["Pipeline", "Notes"]),
        (["MEETS", "pipeline"], ["Pipeline"]),
        (["meeting, pipeline"], ["Pipeline"]),
        (["pipeline", "absent"], []),
        (["$5,000", "555-0100"], ["Costs"]),
        (["7,000"], []),
        (["cafe", "ZURICH", "final"], ["List"]),
        (["会議", "東京", "회의", "दुनिया"], ["List"]),
        (["京東"], []),
        (["NOT"], ["Costs"]),
        (["pipeline OR costs"], []),
        (["pipe*"], []),
        (["subject:pipeline"], []),
        (['"pipeline', "?"], ["Pipeline", "Notes"]),
        (["*"], []),
    ],
)
def test_all_words_must_match_and_none_is_syntax(index, keywords, subjects):
    assert found(index, *keywords) == subjects


def test_more_mentions_in_less_text_rank_higher(tmp_path):
    bodies = {
        "few": "gas a b c",
        "long": "gas a b c d e f g h",
        "many": "gas gas gas c",
        **dict.fromkeys("wxyz", "oil"),
    }
    add_messages(tmp_path / "index", "all", [], [message(*pair) for pair in bodies.items()])
    with MailIndex(tmp_path / "index") as index:
        assert found(index, "gas", inbox=None) == ["many", "few", "long"]


@pytest.mark.parametrize(
    ("filters", "subjects"),
    [
        ({"from_addr": f"Kim <{KIM.upper()}>"}, ["List", "Notes"]),
        ({"to_addr": RAJ}, ["Notes"]),
        ({"to_addr": JANE}, ["Notes", "Pipeline"]),
        ({"from_addr": RAJ, "to_addr": KIM}, ["Blind"]),
        ({"from_addr": "%"}, []),
        ({"sent_after": "2021-03-02 12:00:00", "sent_before": "2021-03-04 12:00:00"}, ["Costs", "Notes"]),
        ({"sent_before": "2021-03-02"}, ["Pipeline"]),
        ({"limit": 2}, ["Blind", "Home"]),
    ],
)
def test_filters_narrow_a_search(index, filters, subjects):
    assert found(index, **filters) == subjects


def test_reading_sees_neither_another_inbox_nor_later_mail(index):
    jane, raj, secret = index.inbox(JANE), index.inbox(RAJ), index.read(None, "<secret@x>")
    for reference in (secret.id, "<secret@x>"):
        assert index.read(raj, reference, sent_before="2021-03-05 12:00:01") == secret
        assert index.read(raj, reference, sent_before="2021-03-05 12:00:00") is None
        assert index.read(jane, reference) is None
    assert [index.read(None, one) for one in (str(secret.id), "", 10**30, "%")] == [None] * 4


def test_mail_cannot_write_itself_into_an_inbox(index):
    assert (found(index, "secret"), found(index, "secret", inbox=RAJ)) == ([], ["Salary"])


_SYNTAX = ['"', "'", "*", "^", "(", ")", "{", "}", ":", "-", "+", ",", "\\", "\0", " ", "\ud800", "\uff02", "\u0301"]
_WORDS = ["OR", "AND", "NOT", "NEAR", "holders", "secret", "pipeline", "1", "会", holder_token(1), "; DROP TABLE mails"]
_TEXT = st.lists(st.sampled_from(_SYNTAX + _WORDS) | st.characters(), max_size=8).map("".join)


@seeded
@given(st.lists(_TEXT, max_size=4), st.none() | _TEXT)
@example([f"w{number}" for number in range(5000)], None)
@example(["会" * 100_000, "1," * 100_000], "(" * 100_000)
def test_no_keyword_raises_or_leaves_the_inbox(index, keywords, text):
    for filters in ({}, {"from_addr": text}, {"to_addr": text, "sent_after": text}):
        assert set(found(index, *keywords, sent_before="2021-03-07", **filters)) <= set(VISIBLE[:-1])
    assert index.read(index.inbox(JANE), text or "") is None


def test_one_index_serves_many_threads(index):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: found(index, "meeting"), range(40))) == [["Pipeline"]] * 40


@pytest.mark.parametrize(
    ("body", "wanted", "shown"),
    [
        ("a b c d e f g h", [], "a b c d…"),
        ("a b c\n\nplanned d e f", ["plans"], "…c planned d e…"),
        ("a planet b c d e plan", ["plan"], "…c d e plan"),
        ("gas " + "filler " * 9 + "the gas price rose again", ["gas", "prices"], "…the gas price rose…"),
        ("a b c CAFÉ d e f", ["cafe"], "…c CAFÉ d e…"),
        ("x" * 10_000, ["y"], "x" * 320 + "…"),
        ("", ["a"], ""),
    ],
)
def test_a_snippet_shows_where_the_words_stand(body, wanted, shown):
    assert snippet(body, wanted, 4) == shown


def test_a_missing_or_cut_index_is_an_input_error(index, tmp_path):
    with pytest.raises(envhub.InputError, match="envhub email-search import"):
        MailIndex(tmp_path / "absent")
    with pytest.raises(envhub.InputError, match="import again"):
        MailIndex(saved(tmp_path / "cut", index.path.read_bytes()[:9000]))
