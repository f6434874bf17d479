"""Each call applies once, for its own owner, or fails in a way that the client reports."""

import sqlite3
import time
from contextlib import closing

import httpx
import pytest
import tinker
import torch

from envhub.errors import InputError
from serving import in_thread
from tinker_clients import User, datum, supervised

FIRST, SECOND = [supervised([1, 2, 3, 4])], [supervised([9, 8, 7])]
ADAM = tinker.AdamParams(learning_rate=0.01, eps=1e-3)


def norm_of(client, *batches):
    for data in batches:
        client.forward_backward(data, "cross_entropy")
    return pytest.approx(client.optim_step(ADAM).result().metrics["grad_norm"], rel=1e-5)


def test_calls_that_are_repeated_and_out_of_order_apply_once_and_in_order(ann):
    model, steady = ann.new().model_id, ann.new()
    for _ in range(2):
        last = ann.post_step(model, 4, **ADAM.model_dump())
        step = ann.post_step(model, 2, **ADAM.model_dump())
        for seq, data in [(3, SECOND), (3, SECOND), (1, FIRST), (1, FIRST)]:
            ann.post_pass(model, seq, data).raise_for_status()
        norms = [ann.fetch(accepted).json()["metrics"]["grad_norm"] for accepted in (step, last)]
    assert norms == [norm_of(steady, FIRST), norm_of(steady, SECOND)]
    assert "already used" in ann.post_pass(model, 1, SECOND).text


def test_a_number_that_never_comes_holds_nothing_up_and_cannot_come_later(ann, monkeypatch):
    monkeypatch.setattr("envhub_trainer.server.tinker.calls.GAP_SECONDS", 0)
    model = ann.new().model_id
    assert ann.fetch(ann.post_pass(model, 2, FIRST)).headers["content-type"] == "application/x-protobuf"
    assert "too late" in ann.post_pass(model, 1, FIRST).text


def test_a_call_that_fails_says_why_and_changes_nothing(ann):
    client, image = ann.new(), tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=1)
    overflowing = [datum([1], target_tokens=[2], logprobs=[-1000.0], advantages=[1.0])]
    client.forward_backward(FIRST, "cross_entropy")
    for arguments, cause in [
        ((FIRST, "stable_reinforce"), "no loss_fn 'stable_reinforce'. Choose from cross_entropy"),
        ((FIRST, "ppo"), "takes the loss_fn_inputs target_tokens, logprobs, advantages"),
        ((overflowing, "ppo", {"beta": 1}), "no loss_fn_config 'beta'"),
        ((overflowing, "ppo", {"clip_low_threshold": 2}), "low <= high"),
        ((overflowing, "importance_sampling"), "not finite"),
        (([*FIRST, supervised([1, 288])], "cross_entropy"), r"data\[1\]'s target_tokens has a token outside"),
        (([supervised([1, 2, 3], [1.0])], "cross_entropy"), "weights has the shape"),
        (([supervised([1, 2], [float("nan")])], "cross_entropy"), "not all finite"),
        (([supervised([1] * 66)], "cross_entropy"), "context length is 64"),
        (([tinker.Datum(tinker.ModelInput(chunks=[image]))], "cross_entropy"), "image"),
    ]:
        with pytest.raises(tinker.RequestFailedError, match=cause):
            client.forward_backward(*arguments).result()
    for adam, cause in [({"beta1": 1}, "betas below 1"), ({"eps": 1e-60}, "weights not finite")]:
        with pytest.raises(tinker.RequestFailedError, match=cause):
            client.optim_step(tinker.AdamParams(**adam)).result()
    assert norm_of(client, SECOND).expected == norm_of(ann.new(), FIRST, SECOND)


def test_a_saved_state_goes_on_as_its_model_does(ann):
    path = (client := ann.trained(rank=3)).save_state("one").result().path
    resumed = ann.service.create_training_client_from_state_with_optimizer(path).result()
    restarted = ann.service.create_training_client_from_state(path).result()
    norms = [norm_of(model, FIRST) for model in (client, resumed, restarted)]
    expected = ann.weights(client)
    torch.testing.assert_close(ann.weights(resumed), expected)
    assert not any(torch.allclose(value, expected[name]) for name, value in ann.weights(restarted).items())
    # `load_state` of version 0.38 loads into a model that exists, and drops its gradient.
    ann.post_pass(older := ann.new(rank=3).model_id, 1, SECOND)
    ann.http.post("/load_weights", json={"model_id": older, "seq_id": 2, "path": path, "optimizer": True})
    ann.post_pass(older, 3, FIRST)
    assert ann.fetch(ann.post_step(older, 4)).json()["metrics"]["grad_norm"] == norms[0]
    with pytest.raises(tinker.RequestFailedError, match="already a checkpoint"):
        client.save_state("one").result()
    with pytest.raises(tinker.RequestFailedError, match="letters, digits"):
        client.save_state("../one").result()


def test_checkpoints_are_listed_and_deleted(ann):
    client = ann.new(rank=3, train_unembed=False, user_metadata={"renderer_name": "plain"})
    state, weights = client.save_state("a", ttl_seconds=3600).result(), client.save_weights_for_sampler("b").result()
    listed = ann.rest.list_checkpoints(client.model_id).result().checkpoints
    assert [(one.tinker_path, one.checkpoint_type, bool(one.expires_at)) for one in listed] == [
        (state.path, "training", True),
        (weights.path, "sampler", False),
    ]
    info = ann.rest.get_weights_info_by_tinker_path(state.path).result()
    assert (info.base_model, info.lora_rank, info.train_unembed) == (ann.model, 3, False)
    ann.rest.set_checkpoint_ttl_from_tinker_path(state.path, None).result()
    ann.rest.delete_checkpoint_from_tinker_path(weights.path).result()
    run = ann.rest.list_training_runs().result().training_runs[0]
    assert (run.last_checkpoint.expires_at, run.last_sampler_checkpoint) == (None, None)
    assert run.user_metadata == {"renderer_name": "plain"}
    assert ann.rest.get_server_capabilities().result().supported_models[0].max_context_length == 64


def test_a_model_that_cannot_be_made_is_refused(ann):
    with pytest.raises(tinker.BadRequestError, match="only the base model"):
        ann.service.create_lora_training_client("Qwen/Qwen3-8B").result()
    with pytest.raises(tinker.BadRequestError, match="rank from 1 to 512"):
        ann.new(rank=513)
    with pytest.raises(tinker.BadRequestError, match="only optimizer is Adam"):
        ann.new(optimizer=tinker.types.DimuonOptimizerConfig())


def test_another_owner_reaches_nothing(ann, bob):
    path, run = (client := ann.new()).save_state("mine").result().path, client.model_id
    session, saved = run.partition(":")[0], f"/training_runs/{run}/checkpoints/weights/mine"
    client.save_weights_and_get_sampling_client().result()
    sample = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {"max_tokens": 1}}
    drawing = ann.http.post("/asample", json=sample).json()["request_id"]
    replies = [bob.post_pass(run, 3, FIRST), bob.post_step(run, 3), bob.http.delete(saved)]
    replies += [bob.http.put(f"{saved}/ttl", json={}), bob.http.get(f"/samplers/{session}:sample:0")]
    replies += map(bob.http.get, [f"{saved}/adapter", f"/training_runs/{run}", f"/training_runs/{run}/checkpoints"])
    for route, body in [
        *((route, {"model_id": run}) for route in ("get_info", "save_weights", "save_weights_for_sampler")),
        ("load_weights", {"session_id": "s", "path": path, "optimizer": False}),
        ("weights_info", {"tinker_path": path}),
        ("create_sampling_session", {"session_id": "s", "sampling_session_seq_id": 0, "model_path": path}),
        ("asample", sample | {"model_path": path}),
        ("asample", sample | {"sampling_session_id": f"{session}:sample:0"}),
        ("retrieve_future", {"request_id": f"{run}/1"}),
    ]:
        replies.append(bob.http.post(f"/{route}", json=body))
    assert {reply.status_code for reply in replies} == {404}
    assert bob.http.post("/retrieve_future", json={"request_id": drawing}).status_code == 410
    assert bob.rest.list_user_checkpoints().result().checkpoints == []
    bob.http.post(f"/sessions/{session}/finish")
    assert client.forward(FIRST, "cross_entropy").result().loss_fn_outputs


def test_every_route_needs_a_key_and_refuses_web_pages(ann):
    paths = ann.http.get(f"{ann.url}/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() if path.startswith("/api/v1") for method in methods]
    with httpx.Client(base_url=ann.url, trust_env=False) as stranger:
        assert len(routes) > 25 and {stranger.request(*route).status_code for route in routes} == {401}
        page = {"x-api-key": ann.http.headers["x-api-key"], "origin": "http://page.invalid"}
        assert {stranger.request(*route, headers=page).status_code for route in routes} == {403}
    assert ann.http.post("/forward_backward", content=bytes((8 << 20) + 1)).status_code == 413
    assert ann.http.post("/forward_backward", content=b"\xff").status_code == 400


@pytest.mark.slow
def test_unfinished_calls_are_limited_for_each_owner(tiny_model):
    with in_thread(tiny_model, max_queued_jobs=2) as (url, _), (user := User(url, tiny_model)).service:
        model = user.new().model_id
        assert [user.post_step(model, seq).status_code for seq in (2, 3, 4, 1)] == [200, 200, 429, 200]


@pytest.mark.slow
def test_an_ended_session_leaves_only_its_checkpoints(tiny_model, monkeypatch):
    monkeypatch.setattr("envhub_trainer.server.tinker.worker._SECONDS_BETWEEN_SWEEPS", 0)
    with in_thread(tiny_model) as (url, service):
        with (user := User(url, tiny_model)).service:
            (client := user.trained()).save_weights_and_get_sampling_client().result()
            path = client.save_state("kept").result().path
        while len(list(service.folder.glob("tinker/*/*"))) > 1:
            time.sleep(0.05)
        assert "has ended" in user.post_step(client.model_id, 5).text
        with (later := User(url, tiny_model)).service:
            assert later.service.create_training_client_from_state(path).result().get_info().lora_rank == 2


@pytest.mark.slow
def test_state_of_a_newer_format_is_refused(tiny_model):
    with in_thread(tiny_model) as (_, service):
        pass
    with closing(sqlite3.connect(service.folder / "tinker/tinker.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="has format 99"), in_thread(tiny_model):
        pass


@pytest.mark.slow
def test_without_the_extra_the_client_is_told_how_to_install_it(tiny_model, monkeypatch):
    monkeypatch.setattr("envhub_trainer.server.tinker.start.find_spec", lambda name: None)
    with in_thread(tiny_model) as (url, _), pytest.raises(tinker.BadRequestError, match=r"pip install .*\[tinker\]"):
        tinker.ServiceClient(base_url=url, api_key="tml-local").create_lora_training_client(tiny_model).result()
