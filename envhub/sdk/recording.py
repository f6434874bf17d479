"""The one channel for an environment's own calls to models, so that its episodes replay without them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from envhub.errors import InfrastructureError, Refused


@dataclass(frozen=True, slots=True)
class Recording:
    """How one episode treats such calls."""

    replay: Sequence[Mapping[str, Any]] | None = None
    """Answer from these records, and never call out."""
    declared: Collection[str] | None = None
    """The only models that it may call, because only they are in the result's fingerprint."""
    stand_in: Callable[[str, dict[str, Any]], dict[str, Any]] | None = None
    """Answers in place of the models, given a source and its request."""

    @contextmanager
    def into(self, records: list[dict[str, Any]]) -> Iterator[None]:
        token = _current.set((self, records, list(self.replay or ())))
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[tuple[Recording, list[dict[str, Any]], list[Mapping[str, Any]]] | None] = ContextVar(
    "envhub_recording", default=None
)


def current_recording() -> tuple[Recording, list[dict[str, Any]]] | None:
    """The episode's recording and its records so far, for an environment that runs in another process."""
    current = _current.get()
    return current[:2] if current else None


def recorded(source: str, request: dict[str, Any], ask: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`ask()`, which gives JSON, kept with the current episode. In a replay, the answer that was kept."""
    current = _current.get()
    if current is None:
        return ask()
    recording, records, unused = current
    if recording.declared is not None and source not in recording.declared:
        raise Refused(
            f"The environment called {source}, which its fingerprint does not cover. Keep the judge in its rewards, "
            "its Config, an attribute or a global of its module."
        )
    if recording.replay is None:
        response = recording.stand_in(source, request) if recording.stand_in else ask()
    else:
        kept = next((one for one in unused if (one["source"], one["request"]) == (source, request)), None)
        if kept is None:
            raise InfrastructureError(f"no recorded verdict of {source} matches what the replay asks it")
        unused.remove(kept)
        response = kept["response"]
    records.append({"source": source, "request": request, "response": response})
    return response
