"""A step's recorded calls, laid out for the model in chunks that fit a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from envhub.sdk.trajectory import Tokens, shared_length
from envhub_trainer.learning.exploration import explored
from envhub_trainer.learning.scores import Bonus, token_scores
from envhub_trainer.model.last_layer import LastLayer
from envhub_trainer.model.network import Network
from envhub_trainer.tokens.tree import pack, rows

_LOGITS_AT_ONCE = 1 << 24
_SLICES_KEPT = 2


@dataclass(frozen=True)
class Chunk:
    sequences: list[tuple[int, ...]]
    counts: list[int]
    """How many of each sequence's last positions predict a sampled token."""
    tokens: Tensor
    """Where those sampled tokens stand among the batch's."""
    temperature: float

    @cached_property
    def size(self) -> int:
        return _tree_size(self.sequences)


class Batch:
    """The sampled tokens of all episodes in one flat order, which is the order of every tensor here."""

    def __init__(
        self, episodes: Sequence[Sequence[Tokens]], network: Network, token_budget: int, hands: int = 1
    ) -> None:
        """Chunks are made smaller if `hands` processes would otherwise not all have one."""
        self._network = network
        calls = [call for episode in episodes for call in episode]
        owners = [index for index, episode in enumerate(episodes) for call in episode for _ in call.sampled]
        self.episode = torch.tensor(owners, device=network.device)
        self.targets = self.episode.new_tensor([token for call in calls for token in call.sampled])
        self.versions = self.episode.new_tensor([call.version for call in calls for _ in call.sampled])
        self.sampler_logprobs = torch.tensor(
            [value for call in calls for value in call.logprobs], device=network.device
        )
        self.reused = torch.zeros_like(self.targets, dtype=torch.bool)
        """Scored from the sampler's own activations, and so no check on it."""
        explores = [place < explored(call) for call in calls for place in range(len(call.sampled))]
        self._explores = self.sampler_logprobs.new_tensor(explores)
        sequences = [inputs(call) for call in calls]
        starts = [0, *accumulate(len(call.sampled) for call in calls)]
        self.chunks: list[Chunk] = []
        # A node has one distribution, so calls at different temperatures cannot share a tree.
        for temperature in sorted({call.temperature for call in calls}):
            alike = [index for index, call in enumerate(calls) if call.temperature == temperature]
            own = [sequences[index] for index in alike]
            budget = (
                token_budget
                if hands == 1
                else min(token_budget, _tree_size(sorted(own)) // hands + max(map(len, own)) // 2)
            )
            for places in pack(own, budget) if network.takes_trees else rows(own):
                group = [alike[place] for place in places]
                tokens = self.episode.new_tensor([at for index in group for at in range(*starts[index : index + 2])])
                counts = [len(calls[index].sampled) for index in group]
                self.chunks.append(Chunk([sequences[index] for index in group], counts, tokens, temperature))
        self.tree_tokens = sum(chunk.size for chunk in self.chunks)
        self.flat_tokens = sum(_flat_size(episode) for episode in episodes)

    def score(self, chunk: Chunk, bonus: Bonus, last: LastLayer | None = None) -> tuple[Tensor, Tensor]:
        """The log-probability and the bonus [tokens] at each of the chunk's sampled tokens."""
        states, row_of, logits, reused = self._network.forward(chunk.sequences, chunk.counts, last)
        if reused is not None:
            self.reused[chunk.tokens] = reused[row_of]
        targets = self.targets[chunk.tokens]
        step = max(1, _LOGITS_AT_ONCE // self._network.config.vocab_size)
        # Logits over a whole vocabulary dwarf everything else, so beyond a few slices they are recomputed, not kept.
        scores = states.new_zeros((len(targets), 3), dtype=torch.float32)
        for start in range(0, len(states), step):
            here = ((row_of >= start) & (row_of < start + step)).nonzero()[:, 0]
            given = (logits, states[start : start + step], row_of[here] - start, targets[here], chunk.temperature)
            if start >= _SLICES_KEPT * step and torch.is_grad_enabled():
                part = checkpoint(token_scores, *given, bonus, use_reentrant=False)
            else:
                part = token_scores(*given, bonus)
            scores = scores.index_copy(0, here, part)
        logprobs, entropy, spread = scores.unbind(1)
        return logprobs, bonus.entropy * entropy + bonus.spread * spread * self._explores[chunk.tokens]


def _tree_size(ordered: Sequence[tuple[int, ...]]) -> int:
    pairs = zip([(), *ordered], ordered, strict=False)
    return sum(len(sequence) - shared_length(previous, sequence) for previous, sequence in pairs)


def inputs(call: Tokens) -> tuple[int, ...]:
    return call.prompt + call.sampled[:-1]


def _flat_size(episode: Sequence[Tokens]) -> int:
    """What a trainer without trees would run: one row an episode, and another wherever its history was rewritten."""
    sequences = [inputs(call) for call in episode]
    return sum(len(sequences[row[0]]) for row in rows(sequences))
