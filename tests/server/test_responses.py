"""OpenAI's Responses API, through the official client."""

import openai
import pytest
from openai.types.responses import Response

DESK = {"type": "function", "name": "desk", "parameters": {"type": "object"}}
CALL = '<think>Look it up.</think>One moment.<tool_call>\n{"name": "desk", "arguments": {"name": "Ana"}}\n</tool_call>'


def streamed(user, **request):
    with user.openai.responses.stream(**{"model": user.name, "input": "Go"} | request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    said = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert said == events[-1].response.output_text and done == [item.id for item in events[-1].response.output]
    return events[-1].response


def test_a_response_is_the_chat_completion_of_the_same_conversation(ann):
    chat = ann.chat(messages=[{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Go"}], seed=4)
    response = ann.respond(instructions="Be brief", extra_body={"seed": 4})
    Response.model_validate(response.to_dict())
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 8)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("ask", [lambda user, **request: user.respond(**request), streamed], ids=["plain", "stream"])
def test_a_tool_loop_is_the_same_with_its_items_sent_back_or_by_id(ann, script, ask):
    script.replies = [CALL, "North.", "North."]
    first = ask(ann, tools=[DESK], instructions="Old rules")
    thought, said, call = first.output
    assert (thought.content[0].text, said.content[0].text) == ("Look it up.", "One moment.")
    assert (call.name, call.arguments) == ("desk", '{"name": "Ana"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "the north desk"}
    items = [{"role": "user", "content": "Go"}, *(item.to_dict() for item in first.output), result]
    assert ask(ann, tools=[DESK], input=items).output_text == "North."
    ask(ann, tools=[DESK], input=[result], previous_response_id=first.id)
    _, by_items, by_id = script.prompts
    assert by_items == by_id and "the north desk" in by_id and "Ana" in by_id and "Old rules" not in by_id


def test_only_its_owner_can_continue_a_response_and_only_if_it_was_stored(ann, bob, tiny_model):
    kept, unstored = ann.respond(model=tiny_model).id, ann.respond(store=False).id
    assert ann.respond(previous_response_id=kept).previous_response_id == kept
    for user, name in ((bob, kept), (ann, unstored), (ann, "resp_unknown")):
        with pytest.raises(openai.NotFoundError) as refusal:
            user.respond(previous_response_id=name)
        assert refusal.value.code == "previous_response_not_found"
        assert user.http.get(f"/responses/{name}/messages").status_code == 404


@pytest.mark.parametrize(
    ("wish", "named"),
    [
        ({"tools": [DESK, {"type": "web_search"}]}, r"tools\.1: the type 'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, r"input\.0: the type 'item_reference'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "'input_image'"),
        ({"input": []}, "nothing to reply to"),
        ({"background": True}, "'background'"),
        ({"conversation": "conv_1"}, "'conversation'"),
        ({"extra_body": {"n": 2}}, "n: this belongs to chat"),
        ({"input": "x" * 3000, "stream": True}, "context length"),
    ],
)
def test_what_the_server_cannot_do_is_refused_by_name(ann, wish, named):
    with pytest.raises(openai.BadRequestError, match=named):
        ann.respond(**wish)
