"""The protocols in which agents ask for a reply, for the training server, its client and an AgentEnv.

Each has one request class. Its `chat()` translates it into a request for chat completions, its `writer()` writes the
answer, and its `read_reply()` reads that back.
"""

from typing import Any, TypeAlias

from envhub.llm.protocols import chat_completions, messages
from envhub.llm.protocols.chat_completions import ChatRequest
from envhub.llm.protocols.messages import MessagesRequest
from envhub.llm.protocols.reading import BadParameter
from envhub.llm.protocols.responses import ResponsesRequest
from envhub.llm.protocols.writing import Answer, Reply

__all__ = [
    "Answer",
    "AnyRequest",
    "BadParameter",
    "ChatRequest",
    "MessagesRequest",
    "Reply",
    "ResponsesRequest",
    "error_body",
    "previous_response",
    "request_type",
]

AnyRequest: TypeAlias = ChatRequest | ResponsesRequest | MessagesRequest

_ROUTES: dict[str, type[AnyRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}


def request_type(path: str) -> type[AnyRequest] | None:
    """Return the class of the requests that go to a path, or None if it is no protocol's."""
    return next((kind for route, kind in _ROUTES.items() if path.endswith(route)), None)


def previous_response(request: AnyRequest) -> str | None:
    """Return the id of the response whose conversation a request continues. Its `chat()` needs those messages."""
    return request.previous_response_id if isinstance(request, ResponsesRequest) else None


def error_body(
    path: str, message: str, status: int, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    """Return an error in the shape that the clients of a path expect: Anthropic's, or else OpenAI's."""
    if path.startswith("/v1/messages"):
        return messages.error_body(message, status, code)
    return chat_completions.error_body(message, status, param, code)
