"""Gymnasium spaces for chat, which `spaces.Text` cannot hold."""

from typing import Any

import gymnasium

from envhub.errors import InputError
from envhub.sdk.messages import Message, MessageLike, Observation, as_action


class _ChatSpace(gymnasium.Space[Any]):
    @property
    def is_np_flattenable(self) -> bool:
        return False

    def _some_text(self) -> str:
        return str(self.np_random.integers(100))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ObservationSpace(_ChatSpace):
    def sample(self, mask: Any = None, probability: Any = None) -> Observation:
        return Observation(messages=(Message.user(self._some_text()),))

    def contains(self, x: Any) -> bool:
        return isinstance(x, Observation)


class ActionSpace(_ChatSpace):
    def sample(self, mask: Any = None, probability: Any = None) -> Message:
        return Message.assistant(self._some_text())

    def contains(self, x: MessageLike) -> bool:
        try:
            as_action(x, 0)
        except InputError:
            return False
        return True
