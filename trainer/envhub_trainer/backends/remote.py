"""A model that learns on a training server, while its environment runs here. Nothing here loads torch."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from envhub.client import ServerError, TrainableModel, Trajectory
from envhub.client.connection import KEY_VARIABLE
from envhub.errors import InputError
from envhub.llm.completion import Completion
from envhub.llm.config import EndpointConfig
from envhub.llm.endpoint import Endpoint
from envhub.rollout.endpoint_policy import EndpointPolicy
from envhub.rollout.policy import Policy, Turn
from envhub.rollout.shortening import require_room
from envhub.sdk.awaiting import wait_for
from envhub.sdk.trajectory import Call, Tokens
from envhub_trainer.backends.checkpoints import Checkpoints, Position
from envhub_trainer.config import LossConfig, OptimizerConfig, TrainConfig
from envhub_trainer.learning.datum import Datum, NotFinite, TurnTokens

_FIGURES = (
    *("loss", "grad_norm", "kl", "clip_fraction", "flat_tokens", "tree_tokens"),
    *("logprob_gap", "mean_logprob_gap", "too_long", "natural_step"),
)
_EPISODES_A_GROUP = 1024


@dataclass
class RemoteBackend:
    """It implements `Backend`. A server's job is a whole step, so `forward_backward` waits for `optim_step`."""

    model: str
    max_lag: int
    facts: dict[str, Any]
    remote: TrainableModel
    endpoint: Endpoint
    endpoint_config: EndpointConfig
    checkpoints: Checkpoints
    keep_checkpoints: int
    constrain: bool = False
    context: int | None = None
    """The server's, if it says."""
    began_with_longer_prompts: bool = False
    _settings: dict[str, Any] = field(default_factory=dict)
    _episodes: list[Trajectory] = field(default_factory=list)

    def policy(self, temperature: float, max_tokens: int, lane: int = 0, untrained: bool = False) -> Policy:
        sampling = {"temperature": temperature, "max_tokens": max_tokens, "extra": {"return_tokens": True}}
        sampling["constrain"] = self.constrain

        def with_tokens(turn: Turn) -> Call:
            drawn: dict[str, Any] = {}

            def chat(request: dict[str, Any]) -> Completion:
                drawn.update((completion := self.endpoint.chat(request)).tokens or {})
                return completion

            call = EndpointPolicy(chat, sampling)(turn)
            columns = {name: tuple(value) if isinstance(value, list) else value for name, value in drawn.items()}
            call.tokens = Tokens(**columns)  # type: ignore[arg-type]
            if turn.can_shorten and self.context:  # Only the server can count. The prompt decides, and not the reply.
                limit = min(turn.observation.max_tokens or max_tokens, max_tokens)
                require_room(len(call.tokens.prompt), limit, self.context)
            return call

        return with_tokens

    def counting_episodes(self) -> AbstractContextManager[Callable[[int], None]]:
        return nullcontext(lambda change: None)

    def set_optimizer(self, config: OptimizerConfig) -> None:
        self._settings, self._episodes = config.model_dump(), []

    def forward_backward(self, data: Sequence[Datum], loss: LossConfig) -> dict[str, float]:
        if self._episodes or any(min(datum.advantages) != max(datum.advantages) for datum in data):
            raise InputError("A server takes one batch a step, with one advantage for each episode.")
        self._settings |= loss.model_dump()
        for datum in data:
            ids = [str(call.completion_id) for call in datum.calls if isinstance(call, TurnTokens)]
            self._episodes.append(Trajectory(ids, datum.advantages[0]))
        return {}

    def optim_step(self) -> dict[str, float]:
        episodes, self._episodes = self._episodes, []
        groups = [episodes[start : start + _EPISODES_A_GROUP] for start in range(0, len(episodes), _EPISODES_A_GROUP)]
        if not groups:
            return {}
        try:
            [step] = wait_for(self.remote.train(groups, rewards_are_advantages=True, **self._settings))["steps"]
        except ServerError as error:
            if str(NotFinite()) not in str(error):
                raise
            return {"not_finite": 1}
        return {name: step[name] for name in _FIGURES if name in step}

    def save(self, position: Position) -> None:
        """The server has the weights."""
        self.checkpoints.run_folder.mkdir(parents=True, exist_ok=True)
        position.write(self.checkpoints.run_folder)

    def flush(self) -> None:
        """The server saves every step."""

    def publish(self, step: int, keep: int | None = None) -> None:
        wait_for(self.remote.prune(self.keep_checkpoints))

    def keeps(self, step: int) -> bool:
        """A run on a server starts from the base model, which is always there."""
        return step == 0

    @contextmanager
    def at_checkpoint(self, step: int, latest: int) -> Iterator["RemoteBackend"]:
        with closing(Endpoint(self.remote.name if step == latest else self.model, self.endpoint_config)) as endpoint:
            yield replace(self, endpoint=endpoint)

    def fetch(self, position: Position) -> None:
        self.checkpoints.save(position, lambda folder: wait_for(self.remote.download(folder)))


@contextmanager
def connect_backend(
    config: TrainConfig, name: str | None, checkpoints: Checkpoints, say: Callable[[str], None]
) -> Iterator[RemoteBackend]:
    """Connect to the server's model of this `name`, or with none, make a new one."""
    if callable(config.loss):
        raise InputError("A loss of your own cannot run on a server.")
    remote = TrainableModel(name or f"{str(config.run)[:80]}-{secrets.token_hex(3)}", config.server)
    with ExitStack() as stack:
        stack.callback(lambda: wait_for(remote.close()))
        if not config.resume:
            wait_for(remote.__aenter__())
        about = wait_for(remote.info())
        url = f"{str(config.server).removesuffix('/v1')}/v1"
        patient = EndpointConfig(base_url=url, api_key_env=KEY_VARIABLE, timeout=600, retries=16)
        endpoint = stack.enter_context(closing(Endpoint(remote.name, patient)))
        say(f"Training {remote.name}, a LoRA on {about['base_model']}, at {config.server}")
        facts = {"server_model": remote.name} | {key: about[key] for key in ("lora_rank", "lora_alpha", "template")}
        yield RemoteBackend(
            about["base_model"],
            config.max_lag or 0,
            facts,
            remote,
            endpoint,
            patient,
            checkpoints,
            config.keep_checkpoints,
            config.constrain,
            about.get("max_context"),
        )
