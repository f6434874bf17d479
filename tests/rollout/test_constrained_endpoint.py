"""An endpoint with `constrain`. The real ones are in tests/server and tests/slow."""

import pytest

from envhub import InputError, Message, Observation, ToolCall
from envhub.llm.completion import Completion
from envhub.rollout.endpoint_policy import EndpointPolicy
from envhub.rollout.policy import Turn

TOOLS = [{"name": "add", "description": "Add.", "parameters": {"type": "object"}}]


def ask(reply, constrain=True, is_cut=False, **fields):
    """Return the request that was sent."""
    sent = {}

    def chat(request):
        sent.update(request)
        message = Message.assistant("", [reply]) if isinstance(reply, ToolCall) else Message.assistant(reply)
        return Completion(message, None, is_cut, 0.0)

    seen = Observation(messages=[Message.user("Go")], **fields)
    EndpointPolicy(chat, {"temperature": 0, "constrain": constrain})(Turn(seen, 0, (), None))
    return sent


def test_choices_and_strict_tools_are_asked_for_only_with_constrain():
    assert ask("a", choices=["a", "b"])["structured_outputs"] == {"choice": ["a", "b"]}
    assert ask("Hi", tools=TOOLS)["tools"][0]["function"]["strict"] is True
    free = ask("c", constrain=False, choices=["a"], tools=TOOLS)
    assert "structured_outputs" not in free and "strict" not in free["tools"][0]["function"]


@pytest.mark.parametrize(
    ("reply", "fields", "cause"),
    [
        ("c", {"choices": ["a", "b"]}, "'c', which is not among the choices"),
        ("Sure! {", {"response_format": {"type": "json_object"}}, "not JSON"),
        ("Hi", {"tools": TOOLS, "tool_choice": "required"}, "no tool call"),
        (ToolCall("add", '{"a": '), {"tools": TOOLS}, "broken call of 'add'"),
        (ToolCall("other", {}), {"tools": TOOLS}, "broken call of 'other'"),
    ],
)
def test_an_endpoint_that_ignores_the_grammar_is_refused_unless_the_reply_was_cut(reply, fields, cause):
    with pytest.raises(InputError, match=f"does not enforce constrain.*{cause}"):
        ask(reply, **fields)
    assert ask(reply, is_cut=True, **fields)


def test_choices_that_would_shut_out_the_tools_are_refused():
    with pytest.raises(InputError, match="can call no tool"):
        ask("a", choices=["a"], tools=TOOLS)
    assert "structured_outputs" not in ask(ToolCall("add", {}), choices=["a"], tools=TOOLS, tool_choice="required")
