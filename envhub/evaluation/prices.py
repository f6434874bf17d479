"""What a model's episodes cost, in US dollars."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from envhub.evaluation.records import Player
from envhub.evaluation.scoring import Outcome
from envhub.sdk.trajectory import Usage

Prices = Mapping[str, tuple[float, float]]
"""By model, for a million input and a million output tokens."""


def cost(player: Player, outcomes: Sequence[Outcome], prices: Prices) -> dict[str, Any]:
    """The fields of Scores that price it, or none: an unknown cost is never shown as 0."""
    usages = [one.usage for one in outcomes if one.usage is not None and not one.failed]
    priced = pricing(player, prices) if usages else None
    if priced is None:
        return {}
    source, price = priced
    calls = Counter(call for usage in usages for call in usage)
    total = math.fsum(count * price(call) for call, count in calls.items())
    return {"cost_per_1000": 1000 * total / len(usages), "price_source": source}


def given_price(player: Player, prices: Prices) -> str | None:
    """The key under which the user priced it: its name, or a run's name without the step."""
    return next((name for name in (player.name, player.name.rpartition("@")[0]) if name in prices), None)


def pricing(player: Player, prices: Prices) -> tuple[str, Callable[[Usage], float]] | None:
    if key := given_price(player, prices):
        read, wrote = prices[key]
        return f"given: {read:g} in, {wrote:g} out", lambda call: (call.input * read + call.output * wrote) / 1e6
    if player.kind != "endpoint":
        return None
    import genai_prices

    def calculate(call: Usage, url: str | None) -> Any:
        usage = genai_prices.Usage(input_tokens=call.input, output_tokens=call.output, cache_read_tokens=call.cached)
        return genai_prices.calc_price(usage, player.name, provider_api_url=url)

    # The endpoint's own provider if the library knows it. Behind a proxy, the maker of a model of that name.
    for url in (player.endpoint, None):
        with suppress(LookupError):
            source = f"genai-prices {genai_prices.__version__}: {calculate(Usage(1, 1), url).provider.id}"
            break
    else:
        return None
    return source, lambda call: float(calculate(call, url).total_price)
