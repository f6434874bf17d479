"""Starting and stopping a contestant's policy."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from envhub.errors import EnvhubError, InfrastructureError, describe
from envhub.evaluation.contestants import Contestant
from envhub.evaluation.records import digest
from envhub.evaluation.settings import EvalSettings
from envhub.rollout.endpoint_policy import EndpointPolicy
from envhub.rollout.policy import Policy, ScriptedPolicy, Turn
from envhub.sdk.awaiting import resolve
from envhub.sdk.messages import Message, as_action
from envhub.sdk.trajectory import Call, Usage
from envhub.store.database import Store
from envhub.store.trajectories import dump_message

if TYPE_CHECKING:
    from envhub.sdk.endpoint import Completion

CONCURRENCY = {"scripted": 16, "function": 16, "endpoint": 16, "local": 256}


@contextmanager
def open_policy(who: Contestant, result: str | None, settings: EvalSettings, refused: set[str]) -> Iterator[Policy]:
    """An endpoint's replies are saved under `result`, and `refused` gains the parameters that it would not take."""
    player = who.player
    if player.kind == "scripted":
        yield _as_episode_errors(ScriptedPolicy("expert" if player.name == "expert" else "random"))
    elif function := who.function:
        yield _as_episode_errors(
            lambda turn: Call(
                turn.observation, as_action(resolve(function(turn.observation)), len(turn.observation.messages))
            )
        )
    elif player.endpoint:
        from envhub.sdk.endpoint import Endpoint

        endpoint = Endpoint(player.name, player.endpoint, settings.api_key_env, settings.timeout, settings.retries)
        with closing(endpoint), ExitStack() as stack:
            paid = stack.enter_context(closing(_PaidReplies(result, endpoint.chat))) if result else endpoint
            yield EndpointPolicy(paid.chat, player.sampling)
            refused.update(endpoint.refused - {"max_tokens"})
    else:
        backends = entry_points(group="envhub.backends", name="transformers")
        if not backends:
            raise EnvhubError("envhub's own package is not installed, so it cannot find its local backend.")
        with next(iter(backends)).load()(player.base or player.name, who.adapter, player.sampling) as local:
            yield lambda turn: replace(local(turn), tokens=None)


def _as_episode_errors(policy: Policy) -> Policy:
    """Users' and authors' players fail as their environments do: one episode at a time."""

    def guarded(turn: Turn) -> Call:
        try:
            return policy(turn)
        except InfrastructureError:
            raise
        except Exception as error:
            raise InfrastructureError(f"the player raised {describe(error)}") from error

    return guarded


class _PaidReplies:
    """Saves each reply as it arrives, so that an episode that was cut off half-way does not buy its turns again."""

    def __init__(self, result: str, chat: Callable[[dict[str, Any]], "Completion"]) -> None:
        self._result, self._chat = result, chat
        self._store, self._lock = Store(shared=True), threading.Lock()

    def chat(self, request: dict[str, Any]) -> "Completion":
        from envhub.sdk.endpoint import Completion

        key = self._result, digest(request)  # The request holds a seed that belongs to this rollout and turn.
        with self._lock:
            rows = self._store.query("SELECT reply FROM replies WHERE result = ? AND request = ?", *key)
        if rows:
            message, usage, *rest = json.loads(rows[0]["reply"])
            return Completion(Message.model_validate(message), usage and Usage(**usage), *rest)
        done = self._chat(request)
        saved = [dump_message(done.message), done.usage and asdict(done.usage), done.hit_token_limit, done.seconds]
        with self._lock, self._store.transaction() as connection:
            connection.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", (*key, json.dumps(saved)))
        return done

    def close(self) -> None:
        with self._lock:
            self._store.close()
