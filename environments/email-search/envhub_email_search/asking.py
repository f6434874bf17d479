"""Putting one question to a model that has the tools."""

from dataclasses import dataclass
from typing import Any

import envhub
from envhub_email_search.env import EmailSearch
from envhub_email_search.mail.index import Mail, MailIndex
from envhub_email_search.questions.tasks import prompt
from envhub_email_search.settings import Settings


@dataclass(frozen=True)
class Reply:
    answer: str
    sources: list[Mail]
    unknown_sources: list[str]
    """What it cited that is no email in the inbox."""
    turns: int


def answer(question: str, inbox: str | None, today: str, settings: Settings, model: str, **sampling: Any) -> Reply:
    """With no `inbox`, all of the index is searched."""
    with MailIndex(settings.index_file()) as index:
        mailboxes = [index.inbox(inbox)] if inbox else index.inboxes()
    owner = next(iter(mailboxes[0].addresses), mailboxes[0].name) if len(mailboxes) == 1 else "the owner of this mail"
    facts: dict[str, Any] = {"question": question, "inbox": inbox, "query_date": today, "message_ids": []}
    task = envhub.Task(id="asked", prompt=prompt(question, owner, today), **facts)
    replies: list[tuple[str, dict[str, Mail | None]]] = []

    class Asked(EmailSearch):
        def tasks(self) -> list[envhub.Task]:
            return [task]

        def respond(self, message: envhub.Message) -> Any:
            step = super().respond(message)
            # A plain reply is malformed in training, but someone who asked wants to read it.
            if said := (self.answer if message.tool_calls else message.text).strip():
                replies.append((said, {source: self.view.resolve(source) for source in self.sources[:100]}))
            return step

    [episode] = envhub.play(Asked, model, [task.id], env=settings.model_dump(), **sampling)
    if episode.error:
        raise envhub.EnvhubError(f"{model} failed. {episode.error}")
    if not replies:
        why = f"ran out of {episode.truncated}" if episode.truncated else "gave an empty reply"
        raise envhub.EnvhubError(f"{model} {why} after {len(episode.calls)} turns, with no answer.")
    said, cited = replies[-1]
    found = {mail.id: mail for mail in cited.values() if mail}
    return Reply(said, list(found.values()), [name for name, mail in cited.items() if not mail], len(episode.calls))
