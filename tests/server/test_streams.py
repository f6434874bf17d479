"""A stream sends text as it is drawn, and never a piece that the finished reply lacks."""

import threading
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from envhub.errors import InfrastructureError
from envhub.llm.protocols import Answer, ChatRequest, Reply, request_type
from envhub_trainer.sampling.generation import Generation
from envhub_trainer.server.chat.drafts import Draft
from envhub_trainer.tokens.renderer import Renderer

GO = [{"role": "user", "content": "Go"}]
ROUTES = {"/chat/completions": {"messages": GO}, "/responses": {"input": "Go"}, "/messages": {"messages": GO}}
TEXT = {"/chat/completions": '"content": "x', "/responses": '"delta": "x', "/messages": '"text": "x'}
TOOLS = [{"type": "function", "function": {"name": "up", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("breaks", [False, True])
def test_the_first_token_arrives_before_the_second_is_drawn(ann, server, route, breaks, monkeypatch):
    heard, add, [letter] = threading.Event(), Generation.add, server[1].completer.renderer.codec.encode("x")

    def add_once_heard(job, token, logprob):
        if job.sampled:
            assert heard.wait(20)
            job._error = InfrastructureError("The sampler is gone.") if breaks else None
        add(job, letter, logprob)

    monkeypatch.setattr(Generation, "add", add_once_heard)
    with ann.http.stream("POST", route, json={"model": ann.name, "stream": True, **ROUTES[route]}) as answer:
        body = ""
        for piece in answer.iter_text():
            if TEXT[route] in (body := body + piece):
                heard.set()
    reply = request_type(f"/v1{route}").read_reply(body)
    assert (reply is None and "The sampler is gone." in body) if breaks else reply.text == "x" * 8


@cache
def renderer_of(family):
    return Renderer(tiny.tokenizer(family))


WORDS = st.lists(st.sampled_from(["a", "Né", "日本", " ", "\n", "<", "<b>", "[1]", "{", "ST", "STOP"]), max_size=6)
TAGGED = '<tool_call>\n{"name": "up", "arguments": {"by": 1}}\n</tool_call>'


@pytest.mark.parametrize("family", ["smollm2", "qwen3", "llama3_1"])
@given(thought=st.none() | WORDS, words=WORDS, calls=st.booleans(), cut=st.none() | st.integers(1, 60))
def test_a_reply_read_token_by_token_is_the_finished_reply(family, thought, words, calls, cut):
    renderer, chat = renderer_of(family), ChatRequest(model="m", messages=GO, tools=TOOLS, stop="STOP", stream=True)
    text = "".join(words) + TAGGED * calls
    if calls and family == "llama3_1":
        text = '{"name": "up", "parameters": {"by": 1}}'
    if thought is not None:
        text = f"<think>\n{''.join(thought)}\n</think>\n\n{text}"
    seen, sampled = chat.observation(), renderer.tokenizer.encode(text, add_special_tokens=False)[:cut]
    prompt, writer = renderer.prompt(seen), chat.writer("name", 0)
    body, draft = writer.start(0), Draft(renderer, seen, prompt.ids, is_led=False)
    for token in sampled:
        draft.sampled.append(token)
        body += writer.progress(0, draft.settled())
    whole = renderer.reply(seen, prompt, sampled)
    streamed = chat.read_reply(body + writer.finish(Answer([Reply(whole)])))
    # Spaces may have gone out before a call, beside which a parser strips them.
    assert streamed.text == whole.text or (whole.tool_calls and streamed.text.strip() == whole.text)
    assert (streamed.reasoning or "", streamed.tool_calls) == (whole.reasoning or "", whole.tool_calls)
