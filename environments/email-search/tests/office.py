"""A two-person office whose every email is known to the tests."""

import json
from datetime import datetime
from email.utils import format_datetime

import envhub
from envhub_email_search.mail.importing import add_messages

ANN, BOB = "ann@example.com", "bob@example.com"
MAIL = {
    ANN: [
        ("rent", "2024-03-01 09:00", "lee@example.org", "Office rent", "The rent is $1,200 from April."),
        ("lunch", "2024-03-05 23:30", "kim@example.org", "Lunch", "Noodles on Friday? " + "Lorem ipsum. " * 60 + "END"),
        ("later", "2024-03-06 00:00", "lee@example.org", "Office rent rise", "The rent becomes TOMORROW-SECRET."),
    ],
    BOB: [("bobs", "2024-03-02 09:00", "lee@example.org", "Office rent for Bob", "Your rent is BOB-SECRET.")],
}
QUESTION = {
    "question": "How much is the rent?",
    "answer": "$1,200",
    "message_ids": ["<rent@example.com>"],
    "inbox_address": ANN,
    "query_date": "2024-03-05",
    "how_realistic": 0.9,
}


def build_index(file):
    for owner, mails in MAIL.items():
        messages = [
            f"Message-ID: <{name}@example.com>\nDate: {format_datetime(datetime.fromisoformat(f'{when}Z'))}\n"
            f"From: {sender}\nTo: {owner}\nSubject: {subject}\n\n{body}\n".encode()
            for name, when, sender, subject, body in mails
        ]
        add_messages(file, owner.partition("@")[0], [owner], messages)
    return str(file)


def write_questions(file, *rows):
    file.write_text("".join(json.dumps(QUESTION | row) + "\n" for row in rows))
    return str(file)


def use(env, tool, **arguments):
    """One call's result, reward and info."""
    seen, reward, _, _, info = env.step(envhub.Message.assistant(tool_calls=[envhub.ToolCall(tool, arguments)]))
    return seen.messages[-1].text, reward, info
