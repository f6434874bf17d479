"""The one move in a model's reply."""

import re

import envhub

MAX_MOVE_CHARS = 80
_BRACKETED = re.compile(r"\[([^\[\]]*)\]")
# No brackets, and no digits but ASCII ones: some games hand whatever matches \d to int().
_MOVE = re.compile(rf"[A-Za-z0-9 ,.:$*/+>♠♥♦♣-]{{1,{MAX_MOVE_CHARS}}}")


def read_move(reply: str) -> str | None:
    """Without its brackets, which a bare move may lack. Naming several is no move, so that hedging does not pay.

    Where the whole reply names several, as reasoning does, its final answer or last line must name one.
    """
    for text in (reply, envhub.rewards.final_answer(reply)):
        named = {move.strip() for move in _BRACKETED.findall(text)}
        if len(named) == 1:
            text = named.pop()
            break
    return text if _MOVE.fullmatch(text) else None
