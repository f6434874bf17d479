"""Resuming after an environment's code has changed, and settings that a run would not use."""

from unittest.mock import Mock

import pytest
import torch
from gymnasium.wrappers import TransformReward

import envhub
from envhub.store.database import Store
from envhub.store.runs import RunLog, find_run
from envhub_trainer import TrainConfig
from envhub_trainer.rl.train import unused_settings
from stored_runs import recorded, weights
from toy_envs import Vowels


def as_it_was():
    return TransformReward(Vowels(), lambda reward: reward)


def edited():
    return TransformReward(Vowels(), lambda reward: reward - 5)


def held_out(run):
    with Store() as store:
        return {step: summary.reward for step, summary in RunLog(store, run).held_out().items()}


def replies(run, step):
    return [call.tokens.sampled for record in recorded(run, step, "held-out")[1] for call in record.trajectory.calls]


def test_the_start_the_best_step_and_the_latest_are_scored_again_with_their_own_weights(quick):
    first = quick(as_it_was, run="r", steps=4, eval_every=1, keep_checkpoints=1, eval_temperature=1)
    old, kept = held_out("r"), sorted({0, first.best_step, 4})
    said = {step: replies("r", step) for step in kept}
    assert said[0] != said[4]

    second = quick(edited, run="r", resume=True, steps=4)
    assert "code of Vowels has changed" in second.warnings[0]
    assert held_out("r") == {step: pytest.approx(old[step] - 10) for step in kept}  # Each of two turns loses 5.
    assert {step: replies("r", step) for step in kept} == said
    assert (second.before.reward, second.best_step) == (pytest.approx(first.before.reward - 10), first.best_step)
    with Store() as store:
        assert {score["step"]: score["reward"] for score in find_run(store, "r").config["outdated_scores"]} == old
    assert quick(edited, run="r", resume=True, steps=4).warnings == []


def test_scoring_again_leaves_the_training_as_it_would_have_been(quick):
    def reworded():
        return TransformReward(Vowels(), lambda earned: earned)

    quick(as_it_was, run="r", steps=2, keep_checkpoints=1)
    resumed = quick(reworded, run="r", resume=True, steps=3)
    assert resumed.warnings and torch.equal(weights(resumed), weights(quick(as_it_was, steps=3)))


def test_a_run_that_began_from_another_is_compared_with_that_start(quick):
    origin = quick(as_it_was, run="origin", eval_temperature=1)
    quick(as_it_was, run="r", model="run:origin", keep_checkpoints=1, eval_temperature=1)
    quick(edited, run="r", model="run:origin", resume=True)
    assert replies("r", 0) == replies("origin", origin.steps) != replies("origin", 0)


def test_scoring_that_is_interrupted_begins_again_at_the_next_resume(quick, monkeypatch):
    first = quick(as_it_was, run="r", steps=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("envhub_trainer.run.held_out.require_usable", Mock(side_effect=KeyboardInterrupt))
        quick(edited, run="r", resume=True)
    assert quick(edited, run="r", resume=True).before.reward == pytest.approx(first.before.reward - 10)


def test_an_edit_to_one_part_of_a_mixture_is_noticed(quick):
    def game():
        return envhub.make("tic-tac-toe")

    quick([as_it_was, game], run="r", steps=1, eval_tasks=1)
    assert "has changed" in quick([edited, game], run="r", resume=True, steps=1, eval_tasks=1).warnings[0]


@pytest.mark.parametrize(
    ("given", "done", "steps", "words"),
    [
        ({"learning_rate"}, 0, 80, "learning_rate has no effect after step 20"),
        ({"learning_rate", "natural_after"}, 20, 80, "learning_rate has no effect, as every step"),
        ({"max_grad_norm"}, 30, 80, "max_grad_norm has no effect, as every step"),
        ({"learning_rate", "natural_after"}, 0, 80, None),
        ({"learning_rate"}, 0, 20, None),
        ({"steps"}, 30, 80, None),
    ],
)
def test_adamws_settings_get_a_warning_where_natural_steps_replace_them(given, done, steps, words):
    warnings = unused_settings(TrainConfig(natural_step=0.06, natural_after=20, steps=steps), given, done)
    assert [words in warning for warning in warnings] == [True] * bool(words)


def test_the_warning_reaches_the_result(quick):
    assert "learning_rate has no effect" in quick(steps=1, natural_step=0.05).warnings[0]


def test_the_advice_to_raise_a_limit_can_be_followed_by_resuming(quick):
    with pytest.raises(envhub.EnvhubError, match="Raise max_context"):
        quick(run="r", max_context=10)
    assert quick(run="r", resume=True, max_context=500, steps=1).before.metrics["turns"] == 2
    longer = quick(run="r", resume=True, max_tokens=12, steps=1)
    assert "another max_tokens" in longer.warnings[0] and max(map(len, replies("r", 0))) == 12
