"""Sampling from a vLLM server, with each step's LoRA hot-loaded and checked."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from envhub.errors import InfrastructureError
from envhub.sdk.trajectory import Tokens
from envhub_trainer.model.network import Network
from envhub_trainer.sampling.agreement import Agreement
from envhub_trainer.sampling.sampler import Request
from envhub_trainer.sampling.vllm_client import VllmClient, VllmError

PROBE_TEXT = (
    "The ferry left at 7:40 with twelve bicycles, a crate of lemons and one nervous goat. Mara counted the tickets "
    "twice, then asked the captain which harbour came next. def total(prices): return sum(prices) * 1.2"
)


class VllmSampler:
    def __init__(self, client: VllmClient, network: Network, probe: Sequence[int]) -> None:
        self.max_context = min(client.max_context, network.max_context)
        self._client, self._network = client, network
        self._probe = list(probe[: min(128, self.max_context - 1)])
        self._loaded: list[str] = []
        self._serving = client.base_name, 0
        with network.model.disable_adapter():
            self._agreement = Agreement(client.logprobs(client.base_name, self._probe), network.logprobs(self._probe))
        self.gap_limit = self._agreement.gap_limit

    def sample(self, request: Request) -> Tokens:
        return self.sample_from(*self._serving, request)

    def sample_from(self, name: str, version: int, request: Request) -> Tokens:
        choice = self._client.complete(
            name,
            list(request.prompt),
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            seed=request.seed,
            stop=list(request.stop),
            stop_token_ids=sorted(request.stop_ids),
            skip_special_tokens=False,
        )
        if choice.get("finish_reason") == "abort":
            raise InfrastructureError("vLLM aborted the request.")
        sampled, logprobs = choice.get("token_ids"), (choice.get("logprobs") or {}).get("token_logprobs")
        if not sampled or not logprobs or len(sampled) != len(logprobs) or None in logprobs:
            raise VllmError(f"vLLM at {self._client.url} gave no token ids with log-probabilities. Upgrade it.")
        return Tokens(request.prompt, tuple(sampled), tuple(logprobs), version, request.temperature or 1.0)

    def publish(self, version: int, adapter: Path) -> None:
        self._serving = self.load(version, adapter), version
        for name in self._loaded[:-1]:
            self.unload(name)

    def load(self, version: int, adapter: Path) -> str:
        """Load the weights that the learner holds now, which are saved in `adapter`. Returns their name."""
        # vLLM keys its prefix cache on the name, and a resumed run can reach the same step with other weights.
        name = f"envhub-{version}-{secrets.token_hex(4)}"
        self._loaded.append(name)
        try:
            self._client.load_adapter(name, adapter)
            served = self._client.logprobs(name, self._probe)
            self._agreement.check(version, served, self._network.logprobs(self._probe))
        except BaseException:
            self.unload(name)
            raise
        return name

    def unload(self, name: str) -> None:
        self._loaded.remove(name)
        self._client.unload_adapter(name)

    def close(self) -> None:
        for name in list(self._loaded):
            self.unload(name)
