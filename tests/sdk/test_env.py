import asyncio
import math
import pickle
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformAction, TransformReward

import envhub
from envhub.hashing import derive_seed
from envhub.sdk.env import task_set
from envhub.sdk.tasks import SPLITS, ListedTasks
from toy_envs import Sums, Vowels


class Endless(envhub.Env):
    min_reward = -2
    max_turns = 3

    async def start(self, task):
        await asyncio.sleep(0)
        return str(self.np_random.random())

    async def respond(self, message):
        await asyncio.sleep(0)
        return envhub.Step("again", rewards={"a": 0.25, "b": 0.5})


@pytest.mark.parametrize("kind", [Sums, Vowels, Endless])
def test_gymnasiums_checker_passes(kind):
    check_env(kind(), skip_render_check=True)


def test_a_steps_reward_is_the_sum_of_its_parts_and_the_context_grows():
    env = Endless()
    env.reset(seed=0)
    observation, reward, *_, info = env.step("hi")
    assert (reward, info["rewards"]) == (0.75, {"a": 0.25, "b": 0.5})
    assert [(m.role, m.text) for m in observation.messages[1:]] == [("assistant", "hi"), ("user", "again")]


def test_running_out_of_turns_leaves_the_declared_minimum():
    env = Endless()
    env.reset(seed=0)
    steps = [env.step("x") for _ in range(3)]
    assert sum(step[1] for step in steps) == -2
    assert steps[-1][2:4] == (False, True)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("x")


def test_async_hooks_work_inside_a_running_loop_and_inside_each_other():
    class Outer(envhub.Env):
        async def start(self, task):
            return Endless().reset(seed=1)[0]

    async def main():
        return Outer().reset(seed=0)[0]

    assert asyncio.run(main()) == Endless().reset(seed=1)[0]


def test_standard_wrappers_stack():
    env = TransformAction(Endless(), str.upper, None)
    env = RecordEpisodeStatistics(TimeLimit(TransformReward(env, lambda reward: 2 * reward), 2))
    env.reset(seed=0)
    env.step("x")
    observation, _, _, truncated, info = env.step("y")
    assert (truncated, info["episode"]["r"], observation.messages[-2].text) == (True, 3.0, "Y")


def test_a_games_splits_are_different_seeds_and_a_task_id_replays_one():
    env = Endless()
    starts = {split: {env.reset(seed=n, options={"split": split})[0] for n in range(50)} for split in SPLITS}
    assert len(set.union(*starts.values())) == 150
    observation, info = env.reset(options={"split": "test"})
    assert env.reset(seed=9, options={"task": info["task"]})[0] == observation


def test_listed_tasks_keep_their_split_when_others_are_added_or_reordered():
    def splits(numbers):
        tasks = ListedTasks({"prompt": f"q{n}"} for n in numbers)
        return {split: {tasks.at(split, i).prompt for i in range(tasks.count(split))} for split in SPLITS}

    few, many = splits(range(500)), splits(reversed(range(1000)))
    assert all(few[split] < many[split] for split in SPLITS)
    assert sum(map(len, many.values())) == len(set.union(*many.values())) == 1000
    assert 70 < len(many["val"]) < 130 and 70 < len(many["test"]) < 130


def test_the_seed_function_is_blake2b_of_its_parts():
    # printf '["split", "q1"]' | b2sum -l 64
    assert derive_seed("split", "q1") == 0x413571D99CA3B73E >> 1


def test_one_task_cannot_be_in_two_splits():
    with pytest.raises(envhub.InputError, match="one split"):
        ListedTasks([{"prompt": "same", "split": "train"}, {"prompt": "same", "split": "test"}])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "tset"}, "Did you mean 'test'"),
        ({"task": "nope"}, "Unknown task"),
        ({"splt": "test"}, "Unknown reset option"),
        ({"task": "train-1", "split": "test"}, "is in the 'train' split"),
    ],
)
def test_bad_reset_options_name_their_cause(options, cause):
    with pytest.raises(envhub.InputError, match=cause):
        Endless().reset(options=options)


def test_tasks_load_once_for_each_configuration():
    loads = []

    class Counted(Sums):
        class Config(envhub.Config):
            size: int = 1

        def tasks(self):
            loads.append(self.config.size)
            return super().tasks()

    for size in (1, 1, 2, 1):
        task_set(Counted(size=size))
    assert loads == [1, 2]


@pytest.mark.parametrize("value", [math.nan, math.inf, None, "1"])
def test_a_reward_must_be_a_finite_number(value):
    class Broken(Vowels):
        def respond(self, message):
            return envhub.Step(rewards={"part": value})

    env = Broken()
    env.reset()
    with pytest.raises(ValueError, match="'part'"):
        env.step("x")


def test_a_reward_under_the_declared_minimum_warns():
    class Harsh(Vowels):
        def respond(self, message):
            return envhub.Step(rewards={"part": -int(message.text)}, done=True)

    env = Harsh()
    env.reset()
    with warnings.catch_warnings(action="error"):
        env.step("0")
    env.reset()
    with pytest.warns(UserWarning, match="min_reward"):
        env.step("1")


@pytest.mark.parametrize("done", [True, False])
def test_a_reward_over_the_declared_range_gets_a_warning_however_the_episode_ends(done):
    class Generous(envhub.Env):
        max_turns = 1

        def start(self, task):
            return "Name a reward."

        def respond(self, message):
            return envhub.Step(rewards={"asked": float(message.text)}, done=done)

        def cut_short(self, reason):
            return envhub.Step()

    env = Generous()
    env.reset()
    with warnings.catch_warnings(action="error"):
        env.step("1")
    env.reset()
    with pytest.warns(UserWarning, match="more than its max_reward of 1"):
        env.step("5")


def test_instances_made_with_other_data_do_not_share_tasks():
    class Given(Sums):
        def __init__(self, prompts):
            super().__init__()
            self.prompts = prompts

        def tasks(self):
            return [{"prompt": str(prompt), "split": "train"} for prompt in self.prompts]

    data = [["easy"], ["hard"], np.array([7, 7]), np.array([8, 8])]
    assert [Given(one).reset()[0].messages[-1].text for one in data] == ["easy", "hard", "7", "8"]


def test_loading_tasks_may_use_another_environment():
    class Derived(Sums):
        async def tasks(self):
            return [{"prompt": Sums().reset(options={"task": "q1"})[0].messages[-1].text, "split": "train"}]

    assert Derived().reset()[0].messages[-1].text == "What is 1 + 3?"


def test_a_new_field_or_answer_does_not_move_a_task_to_another_split():
    assert all(envhub.Task(prompt=f"q{n}").split == envhub.Task(prompt=f"q{n}", answer=n).split for n in range(100))


def test_a_tasks_field_may_have_the_name_of_a_pydantic_method():
    task = envhub.Task(prompt="q", schema="CREATE TABLE t", json={"a": [1]})
    assert (task.schema, task.json) == ("CREATE TABLE t", {"a": [1]})
    assert pickle.loads(pickle.dumps(task)) == task


def test_an_observation_given_to_a_step_by_position_replaces_the_context():
    class Board(Endless):
        def respond(self, message):
            return envhub.Step(envhub.Observation(messages=[envhub.Message.user("Next")], choices=["a", "b"]))

    env = Board()
    env.reset(seed=0)
    seen = env.step("hi")[0]
    assert [message.text for message in seen.messages] == ["Next"] and seen.choices == ("a", "b")


@pytest.mark.parametrize(
    "action, named",
    [({"text": "hi"}, "dict has only text"), (envhub.ToolCall("search"), "ToolCall has only id, name, arguments")],
)
def test_what_is_no_message_is_refused_and_not_read_as_an_empty_one(action, named):
    env = Endless()
    env.reset(seed=0)
    with pytest.raises(envhub.errors.InputError, match=named):
        env.step(action)
    assert env.step({"content": None})[0].messages[1].text == ""
