"""With the library, installed as on a user's first use."""

import random

import numpy as np
import pytest

import envhub
from envhub_textarena.games import GAMES, REFUSED, name_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("textarena")


@pytest.fixture(autouse=True)
def home(shared_home, monkeypatch):
    monkeypatch.setenv("ENVHUB_HOME", str(shared_home))


def play(env, player, seed):
    env.reset(seed=seed)
    rng, done, cut = np.random.default_rng(seed), False, False
    while not (done or cut):
        _, reward, done, cut, _ = env.step(player(rng))
    return reward


def test_a_game_that_draws_at_every_turn_passes_the_check():
    assert envhub.check("textarena", {"game": "LiarsDice-v0"}, tasks=3).failures == []


def test_every_game_is_either_played_or_refused():
    refusals = envhub.make("textarena").refusals
    assert {name_of(game) for game, reason in refusals.items() if not reason} == GAMES.keys()
    assert REFUSED.keys() <= {*refusals, *map(name_of, refusals)}


def test_every_game_takes_a_random_move_and_forfeits_nonsense_in_silence(capfd):
    for name in GAMES:
        env, before = envhub.make("textarena", game=f"{name}-v0"), random.getstate()
        assert play(env, lambda rng: "zork", 0) == -1, name
        env.reset(seed=0)
        assert env.step(env.random(np.random.default_rng(0)))[1] >= 0, name
        assert random.getstate() == before, name
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("name", [name for name, game in GAMES.items() if game.expert and name != "Secretary"])
def test_the_expert_never_loses(name):
    env = envhub.make("textarena", game=f"{name}-v0", **{"seat": "first"} if GAMES[name].players == 2 else {})
    assert min(play(env, env.expert, seed) for seed in range(3)) >= (0.5 if name == "TicTacToe" else 1)


def test_two_experts_draw_and_the_second_seat_loses_at_nim():
    draws = envhub.make("textarena", game="TicTacToe-v0", opponent="expert")
    losses = envhub.make("textarena", game="Nim-v0", opponent="expert", seat="second")
    assert {(play(draws, draws.expert, seed), play(losses, losses.expert, seed)) for seed in range(4)} == {(0.5, 0)}


def test_legal_moves_soften_a_forfeit():
    env = envhub.make("textarena", game="TowerOfHanoi-v0")
    env.reset(seed=0)
    steps = [env.step(reply) for reply in ("A B", "?", "B A", "A B", "B A", "[A B] [A C]", "?")]
    assert [step[1:3] for step in steps] == [(0, False)] * 6 + [(-0.75, True)]


@pytest.mark.parametrize(("history", "roles"), [(False, "su"), (True, "suau")])
def test_options_reach_the_game_and_history_decides_what_is_shown(history, roles):
    env = envhub.make("textarena", options={"max_number": 999}, history=history)
    assert "between 1 and 999" in env.reset(seed=0)[0].messages[-1].text
    messages = env.step("[1]")[0].messages
    assert "".join(message.role[0] for message in messages) == roles and messages[-1].text.endswith("is higher.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"game": "tictactoe"}, "Did you mean 'TicTacToe-v0'?"),
        ({"options": {"max_numbr": 5}}, "Did you mean 'max_number'?"),
        ({"options": {"max_number": "many"}}, "options.max_number: Input should be a valid integer"),
        ({"options": {"max_number": -5}}, "cannot start with these options"),
        ({"opponent": "expert"}, "has one player"),
        ({"game": "Othello-v0", "opponent": "expert"}, "These have one: Nim, TicTacToe"),
    ],
)
def test_bad_input_names_its_cause(settings, message):
    with pytest.raises(envhub.InputError, match=message):
        envhub.make("textarena", **settings).reset(seed=0)


def test_the_list_gives_options_and_reasons(cli):
    assert "Nim-v0: piles=[3, 4, 5]" in cli("textarena", "list", "nim-v0")[1]
    assert "Wordle-v0: refused, as it downloads" in cli("textarena", "list", "wordle")[1]
