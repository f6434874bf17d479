"""The player that takes other seats when no model is given for them."""

import random
import re
from typing import Any

import envhub


def bracketed_options(text: str) -> list[str]:
    """Return the moves, such as `[fold]`, in the last sentence that has any."""
    sentences = reversed(re.split(r"(?<=[.!?])\s+|\n", text))
    return next(filter(None, (re.findall(r"\[[^\[\]]{1,80}\]", sentence) for sentence in sentences)), [])


def random_completion(request: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    options = bracketed_options(envhub.Message.model_validate(request["messages"][-1]).text)
    if not options:
        raise envhub.InputError(
            "Another seat was asked something with no options in [brackets], so it cannot play at random. "
            "Give it a model: --set others=MODEL --set others_url=URL"
        )
    message = {"role": "assistant", "content": rng.choice(options)}
    choice = {"index": 0, "finish_reason": "stop", "message": message}
    return {"id": "random", "object": "chat.completion", "created": 0, "model": "random", "choices": [choice]}
