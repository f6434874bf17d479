"""A prompt that is longer than the token budget, and that many sequences share."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from envhub.sdk.trajectory import Tokens
from envhub_trainer.config import LossConfig
from envhub_trainer.learning.datum import NOT_SAMPLED, Datum
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.network import Network
from envhub_trainer.tokens.tree import pack

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), min_size=1, max_size=12)


def rows_after(*prompts):
    """Eight rows for each prompt, each with five tokens of its own to run."""
    calls = (
        Tokens((*prompt, row, 7, 7), (8, 9, row), (0.0,) * 3, NOT_SAMPLED) for prompt in prompts for row in range(8)
    )
    return [Datum.of([call], 1.0) for call in calls]


@pytest.fixture
def passes(monkeypatch):
    """Gives the tokens of each pass that ran, and checks the gradient against that of flat rows."""
    hidden = Network.hidden

    def run(data, budget, memory=1000):
        def counting(self, layout):
            if layout.ids.shape[1] > memory:
                raise MemoryError
            sizes.append(layout.ids.shape[1])
            return hidden(self, layout)

        learners, sizes = [Learner(tiny.network(tree=tree), budget) for tree in (True, False)], []
        monkeypatch.setattr(Network, "hidden", counting)
        for learner in learners:
            learner.forward_backward(data, LossConfig(loss="cross_entropy"))
        gradients = ([value.grad for value in learner.network.parameters().values()] for learner in learners)
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
        return sizes, learners[0].token_budget

    return run


def test_each_long_prompt_runs_once(passes):
    assert passes(rows_after(range(100), range(1, 91)), budget=40)[0] == [90 + 8 * 5, 100 + 8 * 5]


def test_out_of_memory_it_counts_again_and_the_budget_stays(passes):
    assert passes(rows_after(range(100)), budget=40, memory=120) == ([105] * 8, 40)


@given(SEQUENCES, st.integers(1, 30))
def test_no_tree_has_more_than_the_budget_beyond_its_longest_sequence(sequences, budget):
    groups = pack(sequences, budget, free_prefix=True)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for members in ([sequences[index] for index in group] for group in groups):
        nodes = {sequence[:end] for sequence in members for end in range(1, len(sequence) + 1)}
        assert len(nodes) <= budget + max(map(len, members))
