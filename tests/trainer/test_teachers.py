"""`train --teacher`."""

import json
import math
from typing import ClassVar

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import envhub
import tiny
from endpoints import completion, refusal, serve
from envhub.sdk.trajectory import Tokens
from envhub.store.database import Store
from envhub.store.runs import find_run, list_runs
from envhub_trainer import Datum
from envhub_trainer.backends.local import LocalBackend
from envhub_trainer.config import LOSS_NAMES, LossConfig
from envhub_trainer.learning.datum import NOT_SAMPLED
from envhub_trainer.learning.learner import Learner
from envhub_trainer.rl.teachers.distillation import distilled, reverse_kl
from stored_runs import recorded, weights
from toy_envs import Vowels

slow = pytest.mark.slow
ONE_STEP = {"steps": 1, "groups": 1, "group_size": 3, "max_tokens": 4, "eval_tasks": 1}


class Echo(envhub.Env):
    """It never pays. Its expert's reply depends on what the player said before, which the observation does not show."""

    baselines: ClassVar = {"always-x": lambda env, rng: "x"}

    def start(self, task):
        self.heard = ""
        return "Go"

    def respond(self, message):
        self.heard = message.text
        return envhub.Step(observation="Again", done=self.turns == 2)

    def expert(self, rng):
        return checksum(self.heard)


def checksum(text):
    return str(sum(text.encode()) % 100)


class Taught(Vowels):
    def expert(self, rng):
        return "a"


@pytest.fixture
def given(monkeypatch):
    """The data of each step, as the learner got it."""
    steps, forward_backward = [], LocalBackend.forward_backward

    def noting(self, data, loss):
        steps.append(data)
        return forward_backward(self, data, loss)

    monkeypatch.setattr(LocalBackend, "forward_backward", noting)
    return steps


def saved(folder, family="smollm2", **changes):
    tiny.model("qwen3", **changes).save_pretrained(folder)
    tiny.tokenizer(family).save_pretrained(folder)
    return str(folder)


def texts(datum):
    return [tiny.tokenizer("smollm2").decode(call.sampled).removesuffix("<|im_end|>") for call in datum.calls]


def test_an_expert_labels_the_states_that_the_student_reached(quick, given):
    steps, episodes = recorded(quick(Echo, teacher="expert", **ONE_STEP).run)
    played = [episode.trajectory.calls for episode in episodes]
    assert [texts(datum) for datum in given[0]] == [["0", checksum(calls[0].reply.text)] for calls in played]
    assert len({calls[0].reply.text for calls in played}) == 3, "the student's replies were played, not the expert's"
    for datum, calls in zip(given[0], played, strict=True):
        assert [label.prompt for label in datum.calls] == [call.tokens.prompt for call in calls]
        assert set(datum.advantages) == {1}
    assert [steps[1][name] for name in ("labels", "unlabelled", "trained_groups", "groups")] == [6, 0, 1, 1]


@pytest.mark.parametrize("loss", LOSS_NAMES)
def test_every_loss_imitates_a_label(loss):
    label, flat = Tokens((1, 2), (3, 4), (0.0, 0.0), NOT_SAMPLED), tiny.network(tree=False)
    (-0.5 * tiny.plain_logprobs(flat, label.prompt, label.sampled).mean()).backward()
    learner = Learner(tiny.network(tree=False), 100)
    learner.forward_backward([Datum.of([label], 0.5)], LossConfig(loss=loss, max_tokens=2))
    got, expected = ([value.grad for value in built.parameters().values()] for built in (learner.network, flat))
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)


def test_the_reverse_kl_and_its_blend_with_the_reward_match_a_hand_calculation():
    first = Tokens((1,), (2, 3), (math.log(1 / 2), math.log(1 / 8)), 0)
    second = Tokens((1,), (4,), (math.log(1 / 4),), 0)
    divergences = reverse_kl([first, second], [math.log(1 / 4), math.log(1 / 2), math.log(1 / 4)])
    assert divergences == pytest.approx([0.693, -1.386, 0], abs=1e-3)  # log 2, log 1/4 and log 1.

    def advantages(weight):
        data = distilled([[first], [second]], divergences, [Datum([first], [2.0, 4.0])], weight)
        return [value for datum in data for value in datum.advantages]

    assert advantages(1) == pytest.approx([-0.693, 1.386, 0], abs=1e-3)
    assert advantages(0.25) == pytest.approx([1.5 - 0.173, 3 + 0.347, 0], abs=1e-3)


def test_the_expected_gradient_is_that_of_the_exact_reverse_kl():
    student, teacher = torch.tensor([0.2, -1.0, 0.7], requires_grad=True), torch.tensor([0.1, 0.6, 0.3]).log()
    logprobs = student.log_softmax(0)
    [exact] = torch.autograd.grad((logprobs.exp() * (logprobs - teacher)).sum(), student, retain_graph=True)
    draws = [Tokens((9,), (token,), (logprob,), 0) for token, logprob in enumerate(logprobs.tolist())]
    data = distilled([[draw] for draw in draws], reverse_kl(draws, teacher.tolist()), [], 1.0)
    advantages = torch.tensor([datum.advantages[0] for datum in data])
    [expected] = torch.autograd.grad(-(logprobs.exp().detach() * advantages * logprobs).sum(), student)
    torch.testing.assert_close(expected, exact)


def logprobs_of(model, call):
    logits = model(torch.tensor([call.prompt + call.sampled])).logits[0, len(call.prompt) - 1 : -1]
    return (logits / call.temperature).log_softmax(-1)[range(len(call.sampled)), list(call.sampled)]


@torch.no_grad()
def divergences_from(model, data):
    calls = [call for datum in data for call in datum.calls]
    return torch.cat([torch.tensor(call.logprobs) - logprobs_of(model, call) for call in calls])


def test_a_local_model_gives_what_transformers_own_pass_does(quick, given, tmp_path):
    teacher = saved(tmp_path / "teacher")
    steps, _ = recorded(quick(Echo, teacher=teacher, temperature=0.7, token_budget=4, **ONE_STEP).run)
    expected = divergences_from(AutoModelForCausalLM.from_pretrained(teacher), given[0])
    assert [value for datum in given[0] for value in datum.advantages] == pytest.approx((-expected).tolist(), abs=1e-4)
    assert steps[1]["teacher_kl"] == pytest.approx(expected.mean().item(), abs=1e-4) and steps[1]["grad_norm"] > 0


@slow
def test_in_mixed_precision_a_copy_of_the_student_differs_only_by_rounding(quick, tiny_model):
    steps, _ = recorded(quick(Echo, teacher=tiny_model, dtype="mixed", **ONE_STEP).run)
    assert abs(steps[1]["teacher_kl"]) < 0.02


class Choosing(Echo):
    def start(self, task):
        return envhub.Observation(messages=[envhub.Message.user("Go")], choices=["x1", "x2"])

    def respond(self, message):
        return envhub.Step(done=True)

    def expert(self, rng):
        return "x2"


def test_in_a_grammar_a_local_model_is_held_to_the_same_choices(quick, given, tmp_path, tiny_model):
    teacher = saved(tmp_path / "teacher")
    quick(Choosing, teacher=teacher, constrain=True, **ONE_STEP)
    digits = tiny.tokenizer("smollm2").convert_tokens_to_ids(["1", "2"])
    models = [AutoModelForCausalLM.from_pretrained(name) for name in (tiny_model, teacher)]
    assert len(given[0]) == 3
    for datum in given[0]:
        [call] = datum.calls
        before = torch.tensor([call.prompt + call.sampled[:1]])
        own, theirs = (model(before).logits[0, -1, digits].log_softmax(0) for model in models)
        gap = (theirs - own)[digits.index(call.sampled[1])].item()
        assert datum.advantages == pytest.approx([0, gap, 0], abs=1e-4)  # The x and the end were forced.


def test_in_a_grammar_a_label_is_imitated_within_it(quick, given):
    steps, _ = recorded(quick(Choosing, teacher="expert", constrain=True, **ONE_STEP).run)
    assert [texts(datum) for datum in given[0]] == [["x2"]] * 3 and steps[1]["grad_norm"] > 0
    assert all(datum.calls[0].grammar for datum in given[0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"family": "llama3"}, "another tokenizer.*NAME@URL"), ({"vocab_size": 280}, "scores 280 token ids")],
)
def test_a_model_with_other_tokens_is_refused_before_a_run_is_made(quick, tmp_path, changes, cause):
    with pytest.raises(envhub.InputError, match=cause):
        quick(teacher=saved(tmp_path / "teacher", **changes))
    with Store() as store:
        assert list_runs(store) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"teacher": "expert"}, "has no expert"),
        ({"teacher": "some/model", "compact": True}, "compact=false"),
        ({"teacher": "./nowhere", "model": None}, "Cannot load the model './nowhere'"),
        ({"teacher_weight": 0.5}, "needs a teacher"),
        ({"teacher": "big@http://me:hunter2@127.0.0.1/v1"}, "no password"),
        ({"teacher": "big", "teacher_endpoint": {"base_url": "http://127.0.0.1/v1?key=hunter2"}}, "no password"),
    ],
)
def test_a_teacher_that_cannot_be_had_is_refused(quick, settings, cause):
    with pytest.raises(envhub.InputError, match=cause) as refused:
        quick(**settings)
    assert "hunter2" not in str(refused.value)


def test_a_misspelt_player_gets_a_hint(quick):
    with pytest.raises(envhub.InputError, match="Did you mean 'expert'"):
        quick(Taught, teacher="expert!")


@slow
def test_a_compact_teacher_teaches_only_a_compact_student(quick):
    class Instructed(Taught):
        def start(self, task):
            return [envhub.Message.system("Say a vowel."), envhub.Message.user("Go")]

    quick(Instructed, teacher="expert", run="big", compact=True, **ONE_STEP)
    with pytest.raises(envhub.InputError, match="compact=true"):
        quick(Instructed, teacher="run:big")
    assert recorded(quick(Instructed, teacher="run:big", compact=True, **ONE_STEP).run)[0][1]["grad_norm"] > 0


@slow
def test_a_teacher_with_a_shorter_context_is_refused(quick, tmp_path):
    with pytest.raises(envhub.InputError, match="max_context=512"):
        quick(teacher=saved(tmp_path / "teacher", max_position_embeddings=512))


@slow
def test_a_blend_shares_the_weight_between_labels_and_rewards_and_0_is_plain_grpo(quick, given):
    settings = ONE_STEP | {"group_size": 8, "max_tokens": 8, "spare_groups": 0, "entropy_floor": 0}
    for more in ({}, {"teacher": "expert", "teacher_weight": 0.25}, {"teacher": "expert", "teacher_weight": 0}):
        quick(Taught, **settings, **more)
    plain, blend, unused = ([value for datum in data for value in datum.advantages] for data in given)
    assert plain and unused == plain
    assert blend == pytest.approx([0.75 * value for value in plain] + [0.25] * 8 * 2 * 2)


@slow
def test_a_student_learns_a_baselines_reply_where_no_reward_could_teach_it(quick):
    result = quick(Echo, teacher="always-x", steps=25, groups=1, max_tokens=1, temperature=0.3, learning_rate=0.03)
    steps = recorded(result.run)[0]
    assert steps[1]["teacher_agreement"] < 0.1 and steps[25]["teacher_agreement"] > 0.9
    assert result.warnings == ["always-x gives replies that the student cannot finish in max_tokens = 1."]


@slow
def test_a_student_moves_towards_a_run_that_is_pinned_to_its_checkpoint(quick, given, tiny_model):
    teacher = quick(Taught, teacher="expert", run="big", steps=6, max_tokens=2)
    del given[:]
    result = quick(Echo, teacher="run:big", steps=12, max_tokens=2, group_size=16)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), str(teacher.adapter))
    divergences = [step["teacher_kl"] for step in recorded(result.run)[0].values()]
    assert divergences[0] == pytest.approx(divergences_from(model, given[0]).mean().item(), abs=1e-4)
    assert sum(divergences[-3:]) < sum(divergences[:3]) / 2
    with Store() as store:
        assert find_run(store, result.run).config["teacher"] == "run:big@6"


@slow
@pytest.mark.parametrize("kind", ["expert", "model"])
def test_a_resumed_run_keeps_its_teacher_and_ends_with_the_same_weights(quick, tmp_path, kind):
    teaching = {"teacher": "expert" if kind == "expert" else saved(tmp_path / "teacher"), "teacher_weight": 0.5}
    whole = quick(Taught, steps=2, credit="turn", **teaching)
    quick(Taught, steps=1, credit="turn", run="halves", **teaching)
    # A teacher's figures hold the sampler's rounding, which depends on what it happened to batch.
    torch.testing.assert_close(weights(quick(Taught, run="halves", resume=True)), weights(whole), atol=2e-3, rtol=0)


@slow
def test_an_endpoint_is_asked_once_for_each_observation_and_its_key_is_not_stored(
    cli, given, tiny_model, home, monkeypatch
):
    asked = []

    def answer(path, body, headers):
        asked.append((json.dumps(body["messages"]), body["temperature"], headers["authorization"]))
        return completion("5")

    monkeypatch.setenv("TEACHERS_KEY", "hunter2hunter2")
    small = ["--model", tiny_model, "--steps", 1, "--groups", 1, "-n", 1, "--run", "taught", "-o", "warm_start=false"]
    small += ["-o", "constrain=false"]  # Or a label that names a taken cell would be left out.
    with serve(answer) as url:
        teacher = ["--teacher", "big", "--base-url", url, "-o", "teacher_endpoint.api_key_env=TEACHERS_KEY"]
        code, _, err = cli("train", "tic-tac-toe", *small, *teacher)
        steps, episodes = recorded("taught")
        seen = {call.observation for episode in episodes for call in episode.trajectory.calls}
        assert code == 0 and "agrees" in err and len(asked) == len(set(asked)) == len(seen) < steps[1]["labels"]
        assert steps[1]["teacher_input_tokens"] == 100 * len(seen)
        assert cli("train", "tic-tac-toe", "--resume", "--steps", 2)[0] == 0
    assert {request[1:] for request in asked} == {(0, "Bearer hunter2hunter2")}
    assert [{text for datum in data for text in texts(datum)} for data in given] == [{"5"}, {"5"}]
    assert not [file for file in home.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


@slow
def test_a_turn_that_the_teacher_fails_on_is_counted_and_its_episode_goes_on(quick):
    class Forgetful(Echo):
        def expert(self, rng):
            return ["1"][self.turns]

    result = quick(Forgetful, teacher="expert", **ONE_STEP)
    assert [recorded(result.run)[0][1][name] for name in ("labels", "unlabelled", "errors")] == [3, 3, 0]
    assert "IndexError" in result.warnings[0]


@slow
@pytest.mark.parametrize(
    ("answer", "cause"),
    [(refusal(400, "Bad day"), "labelled none of this step's turns.*Bad day"), (refusal(401, "No"), "answered 401")],
)
def test_a_teacher_that_gives_no_label_stops_the_run(quick, answer, cause):
    with serve(lambda *_: answer) as url, pytest.raises(envhub.EnvhubError, match=cause):
        quick(teacher=f"big@{url}", **ONE_STEP)


@slow
def test_each_environment_of_a_mixture_labels_its_own_episodes(quick, given):
    quick([Echo, Taught], teacher="expert", **ONE_STEP | {"groups": 2})
    assert sorted(texts(datum)[0] for datum in given[0]) == ["0"] * 3 + ["a"] * 3
    with pytest.raises(envhub.InputError, match="no always-x player"):
        quick([Echo, Taught], teacher="always-x")
