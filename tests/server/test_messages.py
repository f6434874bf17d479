"""Anthropic's Messages API, through the official client."""

import anthropic
import pytest
from anthropic.types import Message

GO = [{"role": "user", "content": "Go"}]
DESK = {"name": "desk", "input_schema": {"type": "object"}}
CALL = '<think>Look it up.</think>One moment.<tool_call>\n{"name": "desk", "arguments": {"name": "Ana"}}\n</tool_call>'


def streamed(user, **request):
    with user.anthropic.messages.stream(**{"model": user.name, "messages": GO, "max_tokens": 8} | request) as stream:
        return stream.get_final_message()


either_way = pytest.mark.parametrize(
    "ask", [lambda user, **request: user.message(**request), streamed], ids=["plain", "stream"]
)


def test_a_message_and_its_count_are_those_of_the_same_chat_completion(ann):
    tools = [{"type": "function", "function": {"name": "desk", "parameters": {"type": "object"}}}]
    chat = ann.chat(messages=[{"role": "system", "content": "Be brief"}, *GO], tools=tools, seed=4)
    request = {"model": ann.name, "messages": GO, "system": [{"type": "text", "text": "Be brief"}], "tools": [DESK]}
    message = ann.message(**request, extra_body={"seed": 4})
    Message.model_validate(message.to_dict())
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    counted = ann.anthropic.messages.count_tokens(**request).input_tokens
    assert counted == message.usage.input_tokens == chat.usage.prompt_tokens


@either_way
def test_a_tool_loop_with_thinking(ann, script, ask):
    script.replies = [CALL, "North."]
    first = ask(ann, tools=[DESK], thinking={"type": "adaptive"}, max_tokens=200)
    thought, said, call = first.content
    assert (thought.thinking, said.text, call.input) == ("Look it up.", "One moment.", {"name": "Ana"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "no such desk", "is_error": True}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = ask(ann, tools=[DESK], messages=GO + turns)
    assert (first.stop_reason, last.stop_reason, last.content[0].text) == ("tool_use", "end_turn", "North.")
    assert "Error: no such desk" in script.prompts[1] and '"Ana"' in script.prompts[1]


@either_way
def test_a_stop_sequence_is_named_and_a_thought_that_was_not_asked_for_stays_out(ann, script, ask):
    script.replies = ["<think>Hm.</think>One, two, three"]
    message = ask(ann, stop_sequences=["four", ", th"], max_tokens=200)
    assert [block.text for block in message.content] == ["One, two"]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", th")


@pytest.mark.parametrize(
    ("wish", "kind", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request", "web_search_20250305"),
        ({"messages": [*GO, {"role": "assistant", "content": "I"}]}, "invalid_request", "prefilled"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "invalid_request", "'image'"),
        ({"max_tokens": 0}, "invalid_request", "max_tokens"),
        ({"model": "unknown"}, "not_found", "unknown"),
        ({"extra_headers": {"X-Api-Key": "wrong", "Authorization": "Bearer wrong"}}, "authentication", "key"),
        ({"extra_headers": {"origin": "https://site.example"}}, "permission", "web pages"),
    ],
)
def test_errors_have_anthropics_shape(ann, wish, kind, named):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        ann.message(**wish)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", f"{kind}_error") and named in body["error"]["message"]
