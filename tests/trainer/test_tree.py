from hypothesis import given
from hypothesis import strategies as st

from envhub_trainer.tokens.tree import TokenTree, pack, rows

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), min_size=1, max_size=12)


def prefixes(sequences):
    return {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}


@given(SEQUENCES)
def test_a_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = TokenTree()
    for sequence in sequences:
        path = tree.insert(sequence).path
        assert [(tree.depths[node], tree.tokens[node]) for node in path] == list(enumerate(sequence))
    assert len(tree) == len(prefixes(sequences))


@given(SEQUENCES, st.integers(1, 30))
def test_packing_loses_nothing_and_only_a_lone_row_passes_the_budget(sequences, budget):
    groups = pack(sequences, budget)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for group in groups:
        members = [sequences[index] for index in group]
        assert len(prefixes(members)) <= max(budget, *map(len, members))
    assert len(groups) == 1 or len(prefixes(sequences)) > budget


@given(SEQUENCES)
def test_a_flat_row_holds_only_prefixes_of_its_first_sequence(sequences):
    for row in rows(sequences):
        assert {sequences[index] for index in row} <= prefixes([sequences[row[0]]])
