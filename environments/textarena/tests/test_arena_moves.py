"""What needs no library."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import envhub
from envhub_textarena import TextArena, experts, library
from envhub_textarena.replies import read_move


def game(**state):
    return SimpleNamespace(state=SimpleNamespace(game_state=state, current_player_id=0))


@pytest.mark.parametrize("reply", ["[4]", "4", " 4\n", "I take [ 4 ].", "[4], yes [4]", "Not [1] or [2].\nSo: [4]"])
def test_a_move_may_be_bare_or_have_words_around_it(reply):
    assert read_move(reply) == "4"


@pytest.mark.parametrize("reply", ["", "[]", "[1] [2]", "[1", "[\u00b2]", "[" + "9" * 81 + "]", "[{'a': 1}]"])
def test_a_hedge_or_odd_text_is_no_move(reply):
    assert read_move(reply) is None


@pytest.mark.parametrize(
    ("game_id", "reason"),
    [("Wordle-v0-long", "downloads NLTK"), ("Debate-v0", "OpenRouter"), ("Breakthrough-v0-tiny", "no legal move")],
)
def test_a_refused_game_gives_its_reason_before_the_library_is_imported(game_id, reason):
    with pytest.raises(envhub.InputError, match=f"{game_id} is not supported: .*{reason}"):
        TextArena(game=game_id)


def test_each_episode_draws_from_its_own_generator():
    module, before = library._EpisodeRandom(), random.getstate()

    def draws(seed):
        with library.drawing_from(random.Random()):
            module.seed(seed)
            return [module.random() for _ in range(5_000)][-1]

    def expected(seed):
        generator = random.Random(seed)
        return [generator.random() for _ in range(5_000)][-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draws, range(8))) == list(map(expected, range(8)))
    assert random.getstate() == before


def test_the_nim_expert_leaves_a_zero_sum():
    assert experts.nim(game(piles=[3, 4, 5]), np.random.default_rng(0)) == "0 2"


def test_the_tic_tac_toe_expert_blocks():
    board = [["O", "", ""], ["X", "X", ""], ["O", "", ""]]
    assert experts.tic_tac_toe(game(board=board), np.random.default_rng(0)) == "5"


def test_the_hanoi_expert_needs_two_to_the_n_moves_less_one():
    towers = {"A": [4, 3, 2, 1], "B": [], "C": []}
    for _ in range(15):
        source, target = experts.hanoi(game(towers=towers), np.random.default_rng(0)).split()
        towers[target].append(towers[source].pop())
        assert towers[target] == sorted(towers[target], reverse=True)
    assert towers["C"] == [4, 3, 2, 1]
