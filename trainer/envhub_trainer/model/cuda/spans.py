"""A pass over a token tree, as sequences for variable-length attention. The host does all of this arithmetic.

A branch's fresh nodes are the end of its path. So they are one sequence of queries, whose keys are that path, under a
causal mask that is aligned at the end. That alone would copy a long prompt's keys for every reply. Neighbouring
branches therefore leave the prefix that they share to a second call, where all their queries see one copy of it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor

from envhub_trainer.model.layout import upload
from envhub_trainer.tokens.tree import Branch


@dataclass(frozen=True)
class Spans:
    """The sequences of one call, end to end."""

    queries: Tensor | None
    """Their rows among the pass's fresh nodes. None is all of them, in order."""
    keys: Tensor | None
    """Their nodes in the tree. None is all of them, in order."""
    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor  # [sequences + 1]
    most_queries: int
    most_keys: int
    is_causal: bool
    window: int | None = None


def plan_calls(branches: Sequence[Branch], window: int | None, device: torch.device, few_keys: int = 0) -> list[Spans]:
    """Return the causal call, which has every query, and the call for shared prefixes if there are any.

    Paths that add up to `few_keys` at most are copied whole, which costs less than a second call.
    """
    if window is not None and window >= max(len(branch.path) for branch in branches):
        window = None
    rows = [range(*ends) for ends in pairwise([0, *accumulate(branch.fresh for branch in branches)])]
    if window is None:
        groups = _groups(branches) if sum(len(branch.path) for branch in branches) > few_keys else []
        first_keys = [0] * len(branches)
        for members, shared in groups:
            first_keys[members] = [shared] * (members.stop - members.start)
    else:  # Each query sees another part of a prefix, so none is shared.
        groups, first_keys = [], [max(0, _earlier(branch) - window + 1) for branch in branches]
    paths = [branch.path[first:] for branch, first in zip(branches, first_keys, strict=True)]
    sizes = rows[-1].stop, branches[-1].path[-1] + 1
    calls = [Spans(*_pack(rows, paths, sizes, device), is_causal=True, window=window)]
    if groups:
        together = [range(rows[members.start].start, rows[members.stop - 1].stop) for members, _ in groups]
        prefixes = [branches[members.start].path[:shared] for members, shared in groups]
        calls.append(Spans(*_pack(together, prefixes, sizes, device), is_causal=False))
    return calls


def _groups(branches: Sequence[Branch]) -> list[tuple[slice, int]]:
    """Group neighbours so that the fewest keys are copied. Returns each group, and the length of its shared prefix."""
    links = np.array([min(_common(*pair), *map(_earlier, pair)) for pair in pairwise(branches)], dtype=np.int64)
    saved = np.zeros(len(branches) + 1, dtype=np.int64)  # By the best grouping of the first so many branches.
    last_group = [(0, 0), (0, 0)]  # Its first branch and its prefix, in that grouping.
    for end in range(2, len(branches) + 1):
        # Entry i is for a last group of i + 1 branches.
        shared = np.concatenate([[0], np.minimum.accumulate(links[end - 2 :: -1])])
        totals = saved[end - 1 :: -1] + shared * np.arange(end)
        best = int(totals.argmax())
        saved[end] = totals[best]
        last_group.append((end - 1 - best, int(shared[best])))
    groups, end = [], len(branches)
    while end:
        start, length = last_group[end]
        if length:
            groups.append((slice(start, end), length))
        end = start
    return groups[::-1]


def _earlier(branch: Branch) -> int:
    """Count the nodes of its path that come before its fresh ones."""
    return len(branch.path) - branch.fresh


def _common(first: Branch, second: Branch) -> int:
    """Count the nodes that two paths share. Once they part, they never meet again."""
    depths = range(min(len(first.path), len(second.path)))
    return bisect_left(depths, True, key=lambda depth: first.path[depth] != second.path[depth])


def _pack(
    queries: Sequence[range], keys: Sequence[Sequence[int]], sizes: tuple[int, int], device: torch.device
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor, int, int]:
    """`sizes` counts all the queries and all the keys that there are to pick from."""

    def index(parts: Sequence[Sequence[int]], size: int) -> Tensor | None:
        joined = np.fromiter(chain.from_iterable(parts), dtype=np.int64)
        return None if np.array_equal(joined, np.arange(size)) else upload(joined, device)

    def starts(parts: Sequence[Sequence[int]]) -> Tensor:
        return upload([0, *accumulate(map(len, parts))], device, torch.int32)

    longest = max(map(len, queries)), max(map(len, keys))
    return index(queries, sizes[0]), index(keys, sizes[1]), starts(queries), starts(keys), *longest
