"""Putting each conversation in one split."""

from collections.abc import Sequence

from envhub.data.rows import warn_of
from envhub.data.task_files import split_for
from envhub.file_env.reading import Conversation
from envhub.hashing import derive_seed
from envhub.sdk.tasks import SPLITS


def with_splits(conversations: Sequence[Conversation]) -> list[Conversation]:
    """Give each its split. Of a question that the files put in two splits, keep only the rows of the later one."""
    named = {conversation.split for conversation in conversations}
    placed = {one.opening: one for split in SPLITS for one in conversations if one.split == split}
    kept, overlaps = [], []
    for conversation in conversations:
        last = placed.get(conversation.opening)
        if last and conversation.split not in (None, last.split):
            overlaps.append((conversation, last))
        else:
            kept.append(conversation)
    if overlaps:
        first, later = overlaps[0]
        problem = (
            f"its question is in {first.split} and also in {later.split} ({later.where}), so this copy is left out"
        )
        warn_of([conversation.where for conversation, _ in overlaps], problem)
    given = {opening: conversation.split for opening, conversation in placed.items()}
    openings = dict.fromkeys(conversation.opening for conversation in kept)
    splits = {opening: split_for(opening, given.get(opening), named) for opening in openings}
    _fill_empty_splits(splits)
    for conversation in kept:
        conversation.split = splits[conversation.opening]
    return kept


def _fill_empty_splits(splits: dict[str, str]) -> None:
    """A hash may leave a small file with nothing to score on. Then one question moves there from train."""
    for empty in [split for split in ("test", "val") if split not in splits.values()]:
        if len(spare := [opening for opening, split in splits.items() if split == "train"]) > 1:
            splits[min(spare, key=derive_seed)] = empty
