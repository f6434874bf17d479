"""The local sampler and the learner, within a grammar."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import tiny
from envhub import InputError, Message, Observation
from envhub_trainer.config import LossConfig
from envhub_trainer.learning.datum import Datum
from envhub_trainer.learning.learner import Learner
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.policy import ModelPolicy
from envhub_trainer.sampling.sampler import Request
from envhub_trainer.tokens.renderer import Renderer

RENDERER = Renderer(tiny.tokenizer("smollm2"))
GRAMMARS = RENDERER.codec.grammars
DIGIT = {"type": "integer", "minimum": 1, "maximum": 3}
PAIR = {"type": "object", "properties": {"first": DIGIT, "second": DIGIT}, "required": ["first", "second"]}
ASKED = Observation(messages=(Message.user("Go"),))
FOR_PAIR = ASKED.model_copy(update={"response_format": {"type": "json_schema", "json_schema": {"schema": PAIR}}})
DIGITS = RENDERER.codec.encode("123")


def drawn(network, observations, temperature=1.0):
    with closing(LocalSampler(network, RENDERER.codec.decode)) as sampler, ThreadPoolExecutor(8) as pool:
        policy = ModelPolicy(RENDERER, sampler, temperature, 40, constrain=True)
        return list(pool.map(lambda pair: policy.complete(pair[1], pair[0], ()), enumerate(observations)))


def digit_logprobs(flat, tokens):
    """From transformers' own forward pass: each digit's log-probability among the three digits."""
    logits = flat.model(input_ids=torch.tensor([tokens.prompt + tokens.sampled])).logits[0, len(tokens.prompt) - 1 :]
    among_digits = (logits[:, DIGITS] / tokens.temperature).log_softmax(-1)
    return {at: among_digits[at, DIGITS.index(token)] for at, token in enumerate(tokens.sampled) if token in DIGITS}


@pytest.mark.parametrize(("architecture", "tree"), [("llama", True), ("llama", False), ("linear", True)])
def test_sampler_and_learner_give_each_token_its_chance_among_those_allowed(architecture, tree):
    network, flat = tiny.network(architecture, tree), tiny.network(architecture, tree=False)
    calls = drawn(network, [FOR_PAIR] * 4, temperature=0.7)
    assert all(list(json.loads(call.reply.text)) == ["first", "second"] for call in calls)
    expected = []
    for call in calls:
        free = digit_logprobs(flat, call.tokens)
        expected += [free[at].item() if at in free else 0.0 for at in range(len(call.tokens.sampled))]
    assert [value for call in calls for value in call.tokens.logprobs] == pytest.approx(expected, abs=1e-4)
    learner = Learner(network, 1000, grammars=GRAMMARS)
    assert learner.compare([call.tokens for call in calls], 0)["logprob_gap"] < 1e-4
    assert learner.last_logprobs.tolist() == pytest.approx(expected, abs=1e-4)


def test_the_loss_and_its_gradient_are_those_of_the_free_tokens_alone():
    network, flat = tiny.network(), tiny.network(tree=False)
    calls, weights = [call.tokens for call in drawn(network, [FOR_PAIR] * 3)], [1.0, -2.0, 0.5]
    data = [Datum.of([call], weight) for call, weight in zip(calls, weights, strict=True)]
    figures = Learner(network, 1000, grammars=GRAMMARS).forward_backward(data, LossConfig(loss="cross_entropy"))
    terms = [weight * sum(digit_logprobs(flat, call).values()) for call, weight in zip(calls, weights, strict=True)]
    (expected := -sum(terms) / 6).backward()
    assert figures["loss"] == pytest.approx(expected.item(), abs=1e-5)
    gradients = ([value.grad for value in own.parameters().values()] for own in (network, flat))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_one_prompt_under_several_grammars_and_none_trains_in_one_batch():
    lists = [(), ("x", "y"), ("x", "y", "z"), ("only",)]
    calls = drawn(network := tiny.network(), [ASKED.model_copy(update={"choices": own}) for own in lists])
    assert calls[3].reply.text == "only" and not any(calls[3].tokens.logprobs) and calls[0].tokens.grammar is None
    data, loss = [Datum.of([call.tokens], 1.0) for call in calls], LossConfig(loss="grpo", entropy_weight=0.1)
    learner = Learner(network, 1000, grammars=GRAMMARS)
    assert learner.forward_backward(data, loss)["logprob_gap"] < 1e-4 and learner.optim_step()["grad_norm"] > 0
    with pytest.raises(InputError, match="no `grammars`"):
        Learner(network, 1000).forward_backward(data, loss)


def test_forced_tokens_take_no_pass_of_their_own(monkeypatch):
    network, passes = tiny.network(), []
    hidden = network.hidden
    monkeypatch.setattr(network, "hidden", lambda layout: passes.append(layout) or hidden(layout))
    [call] = drawn(network, [FOR_PAIR])
    assert len(call.tokens.sampled) == len('{"first": 1, "second": 1}') + 1 and len(passes) == 2


def test_truncation_streaming_and_the_token_limit_work_within_a_grammar():
    grammar, streamed = GRAMMARS.compile('start: "<" /[1-3]/ "> and more"'), []
    request = Request((5, 6, 7), 4, 1.0, 0, RENDERER.stop_ids, grammar=grammar)
    with closing(LocalSampler(tiny.network(), RENDERER.codec.decode)) as sampler:
        greedy = sampler.sample(replace(request, temperature=0, on_token=lambda token, _: streamed.append(token)))
        best = {sampler.sample(replace(request, seed=seed, top_k=1)).sampled for seed in range(4)}
    assert best == {greedy.sampled} == {tuple(streamed)} and RENDERER.codec.decode(streamed) in ("<1> ", "<2> ", "<3> ")
