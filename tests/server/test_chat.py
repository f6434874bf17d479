import json
import threading
import time

import httpx
import openai
import pytest

import tiny
from envhub.sdk.trajectory import Tokens
from envhub.web.keys import read_keys
from envhub_trainer.sampling.turns import Turnstile
from serving import in_thread

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("up", "down")]


def texts(response):
    return [choice.message.content for choice in response.choices]


def test_n_seed_logprobs_and_usage(ann):
    first = ann.chat(n=3, seed=5, logprobs=True)
    assert texts(first) == texts(ann.chat(n=3, seed=5)) != texts(ann.chat(n=3, seed=6)) and len(set(texts(first))) == 3
    assert first.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in first.choices)
    prompt = tiny.tokenizer("smollm2").apply_chat_template(
        [{"role": "user", "content": "Go"}], add_generation_prompt=True
    )
    assert first.usage.prompt_tokens == len(prompt["input_ids"])
    assert {ann.name} <= {model.id for model in ann.openai.models.list()}


def test_stop_and_the_token_limit(ann):
    whole = ann.chat(seed=1, max_completion_tokens=40).choices[0]
    mark = next(letter for letter in whole.message.content[3:] if letter.isascii() and letter.isalpha())
    stopped = ann.chat(seed=1, max_tokens=40, stop=mark).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole.message.content.partition(mark)[0], "stop")
    assert ann.chat(seed=1, max_tokens=1).choices[0].finish_reason == "length"


@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS, "tool_choice": "required"}])
def test_a_stream_adds_up_to_the_plain_answer(ann, tools):
    plain = ann.chat(seed=3, n=2, **tools)
    chunks = list(ann.chat(seed=3, n=2, stream=True, stream_options={"include_usage": True}, **tools))
    parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == 1]
    assert "".join(part.delta.content or "" for part in parts) == (plain.choices[1].message.content or "")
    streamed = [call.function.name for part in parts for call in part.delta.tool_calls or ()]
    assert streamed == [call.function.name for call in plain.choices[1].message.tool_calls or ()]
    assert parts[-1].finish_reason == plain.choices[1].finish_reason and chunks[-1].usage == plain.usage


def test_tool_choice_is_honoured_even_by_a_random_model(ann):
    def called(choice):
        return {
            call.function.name
            for one in ann.chat(tools=TOOLS, tool_choice=choice, n=3).choices
            for call in one.message.tool_calls or ()
        }

    assert called({"type": "function", "function": {"name": "down"}}) == {"down"}
    assert set() < called("required") <= {"up", "down"} and called("none") == set()


def test_a_later_turn_continues_the_ids_that_were_sampled(ann, server, monkeypatch):
    tokenizer, prompts = tiny.tokenizer("smollm2"), []
    spelled = (*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.eos_token_id)

    def sample(adapter, request):
        prompts.append(request.prompt)
        return Tokens(request.prompt, spelled, (0.0,) * 3, 0)

    monkeypatch.setattr(server[1].completer.shared_model, "sample", sample)
    messages = [{"role": "user", "content": "Go"}]
    ann.chat(messages=[*messages, ann.chat().choices[0].message, {"role": "user", "content": "More"}])
    assert len(tokenizer.encode("ab")) == 1 and prompts[1][: len(prompts[0]) + 3] == prompts[0] + spelled


@pytest.mark.parametrize(
    ("wish", "param"),
    [
        ({"top_p": 1.1}, "top_p"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"extra_body": {"best_of": 2}}, "best_of"),
        ({"temperature": -1}, "temperature"),
        ({"tool_choice": "required"}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "messages.0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(ann, wish, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        ann.chat(**wish)
    assert refusal.value.param == param
    ann.chat(top_p=1, presence_penalty=0, user="someone")


@pytest.mark.parametrize("length", [3000, 1_000_000])
def test_an_over_long_prompt_is_a_400(ann, length):
    with pytest.raises(openai.BadRequestError) as refusal:
        ann.chat(messages=[{"role": "user", "content": "x" * length}])
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "status"),
    [(b" " * (9 << 20), 413), (iter([b" " * (1 << 20)] * 9), 413), (b"[" * 5000, 400), (b'{"model": "\\ud800"}', 400)],
    ids=range(4),
)
def test_a_body_past_a_limit_is_refused(ann, body, status):
    assert (
        ann.http.post("/chat/completions", content=body, headers={"content-type": "application/json"}).status_code
        == status
    )


def test_a_key_sees_only_its_own_models(ann, bob):
    with pytest.raises(openai.NotFoundError):
        bob.chat(model=ann.name)
    assert ann.name not in bob.http.get("/models").text and bob.http.delete(f"/models/{ann.name}").status_code == 404
    assert bob.http.post("/models", json={"name": "copy", "fork": ann.name}).status_code == 404
    with httpx.Client(base_url=ann.url, trust_env=False) as stranger:
        assert [stranger.get(route).status_code for route in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]


def test_a_web_page_cannot_drive_a_keyless_server_and_a_full_one_says_429(tiny_model):
    with in_thread(tiny_model, max_in_flight=2) as (url, _), httpx.Client(base_url=url, trust_env=False) as http:
        for headers in ({"origin": "https://site.example"}, {"host": "site.example"}, {"sec-fetch-site": "cross-site"}):
            assert http.post("/v1/models", json={"name": "a"}, headers=headers).status_code == 403
        form = http.post("/v1/models", content=json.dumps({"name": "a"}), headers={"content-type": "text/plain"})
        assert form.status_code == 415 and len(http.get("/v1/models").json()["data"]) == 1
        request = {"model": tiny_model, "messages": [{"role": "user", "content": "Go"}], "max_tokens": 1}
        assert [http.post("/v1/chat/completions", json=request | {"n": n}).status_code for n in (3, 2)] == [429, 200]
        assert "envhub_sampled_tokens_total 2.0" in http.get("/metrics").text


def test_another_address_needs_keys(cli):
    code, _, err = cli("serve", "--host", "0.0.0.0")
    assert code == 2 and "needs API keys" in err


def test_a_key_file_reads_as_it_was_saved_and_an_error_hides_the_key(cli, tmp_path):
    (file := tmp_path / "keys").write_bytes(f"\ufeff# Ours\r\n\r\nann: {'a' * 16}\r\n{'b' * 16}\r\n".encode())
    keys = read_keys(file)
    assert (
        keys.owner(f"Bearer {'a' * 16}") == "ann" and keys.owner(f"bearer {'b' * 16}") and not keys.owner("Bearer ann")
    )
    file.write_text("annabelle-smith:hunter2")
    code, _, err = cli("serve", "--keys", file)
    assert code == 2 and "entry 1" in err and "hunter2" not in err


def test_a_busy_key_cannot_starve_another():
    turns, order = Turnstile(), []

    def go(key):
        with turns.turn(key):
            order.append(key)

    with turns.turn("a"):
        go("a")
        threads = [threading.Thread(target=go, args=(key,)) for key in "bab"]
        for arrived, thread in enumerate(threads, 2):
            thread.start()
            while sum(party.members for party in turns._line) < arrived:
                time.sleep(0.001)
    for thread in threads:
        thread.join()
    assert order == ["a", "b", "b", "a"]


def test_the_official_stream_helper_gets_each_log_probability_once(ann):
    request = {"model": ann.name, "messages": [{"role": "user", "content": "Go"}], "n": 2, "seed": 1, "logprobs": True}
    with ann.openai.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    tokens = [
        [[one.token for one in c.logprobs.content] for c in way] for way in (streamed, ann.chat(**request).choices)
    ]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("name", ["", 'a"b', "envhub_argument"])
def test_a_tool_whose_name_cannot_be_forced_is_a_400(ann, name):
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        ann.chat(tools=[{"type": "function", "function": {"name": name}}], tool_choice="required")


def test_huge_tools_are_refused_before_they_are_tokenized(ann):
    with pytest.raises(openai.BadRequestError, match="far over"):
        ann.chat(tools=[{"type": "function", "function": {"name": "a", "description": "x" * 1_000_000}}])


def test_any_name_that_a_chat_takes_can_be_retrieved(ann, bob, tiny_model):
    for name in (tiny_model, ann.name, f"{ann.name}@0"):
        assert ann.openai.models.retrieve(name).id == name
    assert ann.http.get(f"/models/{ann.name}/jobs").json() == []
    assert [user.http.get(f"/models/{ann.name}@{step}").status_code for user, step in ((ann, 1), (bob, 0))] == [404] * 2


def test_the_guards_refusals_are_counted(ann):
    assert ann.http.get("/models", headers={"origin": "https://site.example"}).status_code == 403
    assert 'envhub_refusals_total{status="403"}' in ann.http.get(f"{ann.url}/metrics").text


def test_a_conversation_keeps_its_lane_and_shared_examples_do_not_share_one(ann, server, monkeypatch):
    model, lanes = server[1].completer.shared_model, []
    sample = model.sample
    monkeypatch.setattr(
        model, "sample", lambda adapter, request: lanes.append(request.lane) or sample(adapter, request)
    )
    examples = [{"role": "user", "content": "An example"}, {"role": "assistant", "content": "Its answer"}]
    for question in ("First", "Second"):
        messages = [*examples, {"role": "user", "content": question}]
        for _ in range(3):
            reply = ann.chat(messages=messages).choices[0].message.content
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "More"}]
    assert lanes == [lanes[0]] * 3 + [lanes[3]] * 3 and lanes[0] != lanes[3]
