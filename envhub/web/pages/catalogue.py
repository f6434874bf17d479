"""The catalogue, and one environment."""

from collections import Counter
from collections.abc import Sequence

from envhub.errors import InputError
from envhub.evaluation.leaderboard import Board
from envhub.evaluation.references import for_boards
from envhub.hub.catalogue import catalogue
from envhub.hub.details import listing
from envhub.hub.manifest import Manifest
from envhub.hub.readme import readme
from envhub.store.browse import owners
from envhub.store.database import Store
from envhub.web.markdown import readme_html
from envhub.web.pages.leaderboard import board_view
from envhub.web.rendering import Page


def catalogue_page(store: Store) -> Page:
    results = Counter(one.env for one in owners(store).results.values() if one.has_page)
    has_own = bool(results)
    results.update(one.exam.env for one in for_boards(store) if one.reference)
    environments = list(map(listing, catalogue().values()))
    return Page("catalogue", {"environments": environments, "results": results, "has_own": has_own})


def environment_page(manifest: Manifest, boards: Sequence[Board]) -> Page:
    try:
        text, problem = readme(manifest), None
    except InputError as error:
        text, problem = "", str(error)
    views = [board_view(board) for board in boards if board.exam.env == manifest.name]
    facts = {"env": listing(manifest), "readme": readme_html(text), "problem": problem, "views": views}
    return Page("environment", facts)
