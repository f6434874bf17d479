import threading

import pytest
import tinker
from tinker import ModelInput, SamplingParams

from envhub_trainer.sampling.sampler import Cancelled
from envhub_trainer.server.shared_model import SharedModel
from tinker_clients import ANN, plain_logprobs, supervised

IDS = [11, 12, 13, 14]
PROMPT = ModelInput.from_ints(IDS)


def base_sampler(user):
    return user.service.create_sampling_client(base_model=user.model).result()


def draw(sampler, **params):
    return sampler.sample(PROMPT, 1, SamplingParams(**{"max_tokens": 6, "seed": 0} | params)).result().sequences[0]


def test_a_sampling_client_keeps_its_weights_and_gives_their_logprobs(ann):
    plain = ann.in_peft(client := ann.trained(rank=3))
    sampler = client.save_weights_and_get_sampling_client().result()
    client.forward_backward([supervised(IDS)], "cross_entropy")
    client.optim_step(tinker.AdamParams(learning_rate=0.1)).result()
    result = sampler.sample(PROMPT, 3, SamplingParams(max_tokens=5, seed=1), include_prompt_logprobs=True).result()
    assert len({tuple(reply.tokens) for reply in result.sequences}) == 3 and result.prompt_logprobs[0] is None
    for reply in result.sequences:
        expected = plain_logprobs(plain, supervised(IDS + reply.tokens)).tolist()
        assert result.prompt_logprobs[1:] + reply.logprobs == pytest.approx(expected, abs=1e-4)
    assert sampler.compute_logprobs(PROMPT, 1).result() == [None] * 3 + [pytest.approx(expected[2], abs=1e-4)]
    with plain.disable_adapter():
        of_base = plain_logprobs(plain, supervised(IDS)).tolist()
    assert base_sampler(ann).compute_logprobs(PROMPT).result()[1:] == pytest.approx(of_base, abs=1e-4)
    assert of_base != pytest.approx(expected[:3], abs=0.01)


def test_the_servers_own_models_are_untouched_by_tinkers(ann):
    def chat():
        messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Go"}]
        request = {"model": "own", "messages": messages, "max_tokens": 3, "seed": 0}
        reply = ann.http.post(f"{ann.url}/v1/chat/completions", json=request | {"logprobs": True}, headers=key)
        return [token["logprob"] for token in reply.json()["choices"][0]["logprobs"]["content"]]

    key = {"authorization": f"Bearer {ANN}"}
    ann.http.post(f"{ann.url}/v1/models", json={"name": "own"}, headers=key)
    before = chat()
    ann.trained(rank=32)
    assert chat() == pytest.approx(before, abs=1e-5)


def test_a_reply_ends_at_a_stop_or_a_limit(ann):
    whole = draw(sampler := base_sampler(ann))
    assert (len(whole.tokens), whole.stop_reason) == (6, "length")
    stopped = draw(sampler, stop=[whole.tokens[2]])
    assert (stopped.tokens, stopped.stop_reason) == (whole.tokens[:3], "stop")
    assert len(draw(sampler, stop=[], max_tokens=1000).tokens) == 64 - len(IDS)


def test_a_truncated_draw_is_honoured_and_has_no_logprobs_to_train_on(ann):
    truncated = draw(sampler := base_sampler(ann), top_k=1)
    assert truncated.tokens == draw(sampler, temperature=0).tokens and truncated.logprobs is None


def test_an_inflight_client_follows_later_saves(ann):
    client = ann.new()
    first = client.save_weights_and_get_sampling_client(kind="inflight").result()
    before = first.compute_logprobs(PROMPT).result()
    client.forward_backward([supervised(IDS)], "cross_entropy")
    client.optim_step(tinker.AdamParams(learning_rate=0.01))
    second = client.save_weights_and_get_sampling_client(kind="inflight").result()
    assert first.compute_logprobs(PROMPT).result() == second.compute_logprobs(PROMPT).result() != before


@pytest.fixture
def sweep(monkeypatch):
    """Return what has the server sweep, which it does before each of a training client's calls."""
    monkeypatch.setattr("envhub_trainer.server.tinker.worker._SECONDS_BETWEEN_SWEEPS", 0)
    return lambda client: [client.optim_step(tinker.AdamParams()).result() for _ in range(2)]


def test_a_waiting_request_keeps_the_weights_that_an_inflight_save_replaces(ann, monkeypatch, sweep):
    def late(self, adapter, request):
        folders.append(adapter.folder)
        waiting.set()
        go.wait(60)
        return sample(self, adapter, request)

    sample, folders, waiting, go = SharedModel.sample, [], threading.Event(), threading.Event()
    monkeypatch.setattr(SharedModel, "sample", late)
    sampler = (client := ann.new()).save_weights_and_get_sampling_client(kind="inflight").result()
    reply = sampler.sample(PROMPT, 1, SamplingParams(max_tokens=1))
    waiting.wait(60)
    client.save_weights_and_get_sampling_client(kind="inflight").result()
    sweep(client)
    go.set()
    assert len(reply.result().sequences[0].tokens) == 1
    sweep(client)
    assert not folders[0].exists()


def test_saving_under_a_name_again_leaves_its_earlier_client_its_weights(ann, sweep):
    def save():
        path = client.save_weights_for_sampler("latest").result().path
        return ann.service.create_sampling_client(model_path=path).result()

    client = ann.new()
    before = (first := save()).compute_logprobs(PROMPT).result()
    client.forward_backward([supervised(IDS)], "cross_entropy")
    client.optim_step(tinker.AdamParams(learning_rate=0.01))
    second = save()
    sweep(client)
    assert first.compute_logprobs(PROMPT).result() == before != second.compute_logprobs(PROMPT).result()


def test_replies_in_flight_are_limited_and_a_cancelled_request_gives_up_its_places(ann, monkeypatch):
    def stalled(self, adapter, request):
        request.cancelled.wait(60)
        raise Cancelled

    def ask(count):
        return ann.http.post("/asample", json=request | {"num_samples": count})

    request = {"prompt": {"chunks": [{"tokens": IDS}]}, "sampling_params": {"max_tokens": 1}}
    with monkeypatch.context() as patch:
        patch.setattr(SharedModel, "sample", stalled)
        held = ask(16).json()["request_id"]
        assert ask(1).status_code == 429
        ann.http.post("/cancel_future", json={"request_id": held})
    assert len(base_sampler(ann).sample(PROMPT, 16, SamplingParams(max_tokens=1)).result().sequences) == 16


def test_what_cannot_be_sampled_is_refused_by_name(ann):
    sampler, usual = base_sampler(ann), {"prompt": PROMPT, "num_samples": 1, "sampling_params": SamplingParams()}
    for change, cause in [
        ({"topk_prompt_logprobs": 5}, "topk_prompt_logprobs"),
        ({"num_samples": 17}, "from 1 to 16"),
        ({"prompt": ModelInput.from_ints([288])}, "vocabulary"),
        ({"prompt": ModelInput.from_ints([1] * 64)}, "context length is 64"),
        ({"prompt": ModelInput.empty()}, "no tokens"),
        ({"sampling_params": SamplingParams(temperature=-1)}, "temperature"),
        ({"sampling_params": SamplingParams(stop="")}, "stop takes"),
    ]:
        with pytest.raises(tinker.BadRequestError, match=cause):
            sampler.sample(**usual | change).result()
