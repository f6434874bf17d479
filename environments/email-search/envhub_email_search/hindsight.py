"""The expert for free questions. It knows the right mail and the answer, and shows a short way to them."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

import envhub
from envhub_email_search.guessing import keywords_of
from envhub_email_search.matching import DONT_KNOW, contains
from envhub_email_search.players import answering, calling
from envhub_email_search.view import View

_MOST_KEYWORDS = 8
_MOST_SEARCHES = 4
_SEARCHES_IN_VAIN = 2
"""How often it searches before it says that the mail does not say."""
_GOOD_RANK = 3
_BLIND_START = 0.5
"""The share of episodes whose first search ignores the label. Those that miss show what to do after a miss."""


def expert(task: envhub.Task, view: View, turns_left: int, rng: np.random.Generator) -> envhub.Message:
    """Return the next reply, whoever played the turns before. It gives no answer from mail that it has not found."""
    right = [mail.id for reference in task.message_ids if (mail := view.resolve(reference))]
    found = [row for row in right if row in view.ranks]
    if found:
        page = _page_to_read(task.answer, found[0], view)
        if page is None or turns_left == 1:
            return answering(task.answer, [view.handle(row) for row in found])
        return calling("read_email", {"message_id": view.handle(found[0]), **({"page": page} if page > 1 else {})})
    tried = {search.keywords for search in view.searches}
    untried = [query for query in _queries(task.question) if query not in tried]
    if not untried or turns_left == 1 or len(view.searches) >= (_MOST_SEARCHES if right else _SEARCHES_IN_VAIN):
        return answering(DONT_KNOW)
    is_blind = not right or (not view.searches and turns_left > 3 and rng.random() < _BLIND_START)
    return calling("search_emails", {"keywords": untried[0] if is_blind else _best_query(untried, right, view)})


def _queries(question: str) -> Iterator[str]:
    """Yield searches of the question's own words, the likeliest first: pairs, then single words, then triples."""
    keywords = keywords_of(question)[:_MOST_KEYWORDS]
    for size in (2, 1, 3):
        for places in sorted(combinations(range(len(keywords)), size), key=sum):
            yield " ".join(sorted((keywords[place] for place in places), key=question.find))


def _best_query(queries: list[str], right: list[int], view: View) -> str:
    """Return the first query that ranks a right mail well, or else the one that ranks it best."""
    ranks = {}
    for query in queries:
        ranks[query] = next((rank for rank, hit in enumerate(view.hits(query), 1) if hit.id in right), np.inf)
        if ranks[query] <= _GOOD_RANK:
            return query
    return min(ranks, key=ranks.__getitem__)


def _page_to_read(answer: str, row: int, view: View) -> int | None:
    """Return the page that holds the answer, or the first if none does. None once that or the answer has been shown."""
    if any(contains(text, answer) for text in view.shown[row]):
        return None
    pages = view.pages(row)
    page = next((number for number, text in enumerate(pages, 1) if contains(text, answer)), 1)
    if row not in view.opened:  # Nothing tells a model of the later pages until it has seen the first.
        return 1
    return None if pages[page - 1] in view.shown[row] else page
