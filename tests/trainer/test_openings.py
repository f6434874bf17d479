import json

import pytest

import envhub
from stored_runs import recorded


class Errand(envhub.Env):
    """Three turns. A cut pays for the vowels so far, and less than giving up does."""

    min_reward = -1
    max_reward = 0

    class Config(envhub.Config):
        can_give_up: bool = False
        pay: float = 0.01

    def start(self, task):
        self.vowels = 0
        return "Go"

    def respond(self, message):
        self.vowels += sum(letter.lower() in "aeiou" for letter in message.text)
        gives_up = self.config.can_give_up and sum(map(ord, message.text)) % 3 == 0
        return envhub.Step("More", done=gives_up or self.turns == 3)

    def cut_short(self, reason):
        return envhub.Step(rewards={"progress": self.config.pay * self.vowels - 1})

    def expert(self, rng):
        return "a"


def turns_played(run, step):
    _, records = recorded(run, step)
    return {len(record.trajectory.calls) for record in records}


def test_the_first_steps_play_openings_and_later_steps_and_every_check_play_whole_episodes(quick, cli):
    result = quick(Errand, steps=2, opening_steps=1, opening_turns=2)
    assert [turns_played(result.run, step) for step in (1, 2)] == [{2}, {3}]
    assert (result.before.reward, result.after.reward) == (0, 0)
    steps, _ = recorded(result.run)
    first, second = steps.values()
    assert first["trained_groups"] and first["reward"] < -0.8
    assert (first["opening_turns"], "opening_turns" in second) == (2, False)
    code, out, err = cli("runs", "rescore", result.run, "--env", __file__, "--json")
    assert code == 0, err
    rescored = json.loads(out)
    assert (rescored["failed"], rescored["diverged"], rescored["changed"]) == (0, 0, [])


def test_openings_that_teach_nothing_give_way_to_whole_episodes_and_not_to_imitation(quick):
    result = quick(Errand, steps=4, opening_steps=100, groups=6, group_size=2, max_tokens=1, env={"pay": 0})
    assert [turns_played(result.run, step) for step in (3, 4)] == [{1}, {3}]


def test_openings_are_counted_from_the_warm_start_also_after_resuming(quick):
    run = quick(Errand, steps=2, opening_steps=2, warm_start=True, warm_start_tasks=2).run
    quick(Errand, run=run, resume=True, steps=4)
    assert [turns_played(run, step) for step in (2, 3, 4)] == [{1}, {1}, {3}]


def test_an_episode_that_ends_within_its_opening_is_not_rewarded_for_escaping_the_cut(quick):
    run = quick(Errand, steps=1, opening_steps=1, group_size=12, env={"can_give_up": True}).run
    _, records = recorded(run)
    ended = [record.advantage for record in records if not record.trajectory.truncated]
    cut = [record.advantage for record in records if record.trajectory.truncated]
    assert ended and set(ended) == {None}
    assert max(cut) > 0 and sum(cut) == pytest.approx(0, abs=1e-6)
