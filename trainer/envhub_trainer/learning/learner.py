"""One update of the LoRA."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from envhub.errors import EnvhubError
from envhub.sdk.trajectory import Tokens
from envhub_trainer.learning.batch import Batch
from envhub_trainer.learning.losses import Loss, LossInput, kl_to_base, total_loss
from envhub_trainer.model.network import Network


@dataclass(frozen=True)
class Example:
    calls: Sequence[Tokens]
    advantage: float


@dataclass(frozen=True)
class Objective:
    loss: Loss
    clip_low: float
    clip_high: float
    max_tokens: int = 256
    kl_weight: float = 0.0
    entropy_weight: float = 0.0


class Learner:
    def __init__(self, network: Network, token_budget: int, from_base: bool = True) -> None:
        """The KL term pulls towards the base model, or else towards the LoRA as it is now."""
        self.network, self._token_budget = network, token_budget
        self.optimizer = torch.optim.AdamW(network.parameters().values(), betas=(0.9, 0.99), weight_decay=0.0)
        self._start = None if from_base else [value.detach().clone() for value in network.parameters().values()]

    def backward(self, goal: Objective, examples: Sequence[Example], version: int) -> dict[str, float]:
        """Compute the gradient, and return statistics. `version` is that of the weights now."""
        entropy_weight = goal.entropy_weight
        batch = Batch([example.calls for example in examples], self.network, self._token_budget)
        advantages = batch.sampler_logprobs.new_tensor([example.advantage for example in examples])[batch.episode]

        def record(logprobs: Tensor) -> LossInput:
            sizes = len(examples), goal.max_tokens, goal.clip_low, goal.clip_high
            return LossInput(logprobs, batch.sampler_logprobs, advantages, batch.episode, *sizes)

        with self.network.lock:
            self.optimizer.zero_grad()
            base = None
            if goal.kl_weight:
                with self.network.with_lora_as(self._start):
                    base = self._logprobs(batch)
            # The loss always sees the whole batch, with one chunk live and the others constant. Their values
            # matter to the live chunk's gradient only if the loss couples tokens, and then they are computed first.
            coupled = not goal.loss.tokenwise and len(batch.chunks) > 1
            logprobs = self._logprobs(batch) if coupled else batch.sampler_logprobs
            entropy = torch.zeros_like(logprobs)
            for chunk in batch.chunks:
                live, live_entropy = batch.score(chunk, entropy_gradient=bool(entropy_weight))
                logprobs = logprobs.index_copy(0, chunk.tokens, live)
                entropy = entropy.index_copy(0, chunk.tokens, live_entropy)
                loss = total_loss(goal.loss, record(logprobs), entropy, entropy_weight, base, goal.kl_weight)
                loss.backward()
                logprobs, entropy = logprobs.detach(), entropy.detach()
        statistics = {"loss": loss.item(), "flat_tokens": batch.flat_tokens, "tree_tokens": batch.tree_tokens}
        (pull,) = torch.autograd.grad(goal.loss.terms(record(logprobs.requires_grad_())).sum(), logprobs)
        statistics["clip_fraction"] = ((pull == 0) & (advantages != 0)).float().mean().item()
        if base is not None:
            statistics["kl"] = kl_to_base(record(logprobs), base).mean().item()
        return statistics | _gaps(batch, logprobs, version)

    def imitate(self, conversations: Sequence[Sequence[Tokens]]) -> dict[str, float]:
        """Compute the gradient of the replies' mean negative log-likelihood, and return statistics."""
        batch, total = Batch(conversations, self.network, self._token_budget), 0.0
        with self.network.lock:
            self.optimizer.zero_grad()
            for chunk in batch.chunks:
                loss = -batch.score(chunk)[0].sum() / len(batch.targets)
                loss.backward()
                total += loss.item()
        return {"loss": total, "flat_tokens": batch.flat_tokens, "tree_tokens": batch.tree_tokens}

    def step(self, learning_rate: float, max_grad_norm: float) -> float:
        """Apply the gradient, and return its norm before clipping."""
        with self.network.lock:
            norm = torch.nn.utils.clip_grad_norm_(self.network.parameters().values(), max_grad_norm)
            if not norm.isfinite():
                raise EnvhubError("The gradient is not finite, so it was not applied. Lower the learning rate.")
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
            self.optimizer.zero_grad()
        return norm.item()

    def compare(self, calls: Sequence[Tokens], version: int) -> dict[str, float]:
        """The gaps to the sampler alone, for a step that has nothing to learn from."""
        batch = Batch([calls], self.network, self._token_budget)
        with self.network.lock:
            return _gaps(batch, self._logprobs(batch), version)

    @torch.no_grad()
    def _logprobs(self, batch: Batch) -> Tensor:
        logprobs = torch.empty_like(batch.sampler_logprobs)
        for chunk in batch.chunks:
            logprobs[chunk.tokens] = batch.score(chunk)[0]
        return logprobs


def _gaps(batch: Batch, logprobs: Tensor, version: int) -> dict[str, float]:
    gaps = (logprobs - batch.sampler_logprobs)[batch.versions == version].abs()
    return {"logprob_gap": gaps.max().item(), "mean_logprob_gap": gaps.mean().item()} if len(gaps) else {}
