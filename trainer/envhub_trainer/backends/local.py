"""A model that learns in this process, for `train`, `sft` and `serve` alike."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from envhub.errors import EnvhubError, describe
from envhub_trainer.backends.checkpoints import Checkpoints, Position, read_json, write_json
from envhub_trainer.backends.plan import Needs, Plan
from envhub_trainer.backends.planning import spare_bytes
from envhub_trainer.backends.vllm_servers import started_servers
from envhub_trainer.config import LossConfig, ModelConfig, OptimizerConfig
from envhub_trainer.hardware.cpu import keep_freed_memory
from envhub_trainer.hardware.memory import Shape
from envhub_trainer.learning.datum import Datum, NotFinite
from envhub_trainer.learning.distributed import ProcessGroup, TorchProcessGroup
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.engine_choice import describe_engine
from envhub_trainer.model.loading import load, load_adapter, save_adapter, with_lora
from envhub_trainer.model.lora_targets import saved_targets
from envhub_trainer.model.network import Network
from envhub_trainer.sampling.agreement import require_small_gap
from envhub_trainer.sampling.guessing import remembered, spell
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.policy import ModelPolicy
from envhub_trainer.sampling.sampler import FLOAT32_GAP, HALF_PRECISION_GAP, Request
from envhub_trainer.sampling.vllm.alternation import Alternation
from envhub_trainer.sampling.vllm.process import DidNotStart
from envhub_trainer.sampling.vllm.replica import Replica
from envhub_trainer.sampling.vllm.sampler import PROBE_TEXT, VllmSampler
from envhub_trainer.tokens.renderer import Renderer

_CHECK_PROMPT = 16
_CHECK_REPLY = 2
_REPLIES_FILE = "replies.json"


@dataclass
class LocalBackend:
    """It implements `Backend`. No step is applied unless the sampler and the learner agree."""

    config: ModelConfig
    model: str
    max_lag: int
    renderer: Renderer
    learner: Learner
    sampler: LocalSampler | VllmSampler
    checkpoints: Checkpoints
    facts: dict[str, Any] = field(default_factory=dict)
    version: int = 0
    """The step whose weights the learner holds."""
    lockstep: int | None = None
    """If it samples in lockstep, the most episodes that are played at once."""
    constrain: bool = False
    untrained_renderer: Renderer | None = None
    """The renderer that suits the weights that the run began with, if `renderer` does not."""
    _has_published: bool = False
    """Whether the sampler follows the learner. A server's follows whichever adapter a client asks for."""
    _replies: str = ""
    """In lockstep, those of the latest batch, for the sampler to guess from. They affect its rounding."""

    @property
    def began_with_longer_prompts(self) -> bool:
        return self.untrained_renderer is not None

    def policy(self, temperature: float, max_tokens: int, lane: int = 0, untrained: bool = False) -> ModelPolicy:
        renderer = self.untrained_renderer if untrained and self.untrained_renderer else self.renderer
        context = self.config.max_context
        return ModelPolicy(renderer, self.sampler, temperature, max_tokens, context, lane, self.constrain)

    def counting_episodes(self) -> AbstractContextManager[Callable[[int], None]]:
        if self.lockstep and isinstance(self.sampler, LocalSampler):
            return self.sampler.in_lockstep(self.lockstep, self._replies)
        return nullcontext(lambda change: None)

    def set_optimizer(self, config: OptimizerConfig) -> None:
        self.learner.set_optimizer(config)

    def forward_backward(self, data: Sequence[Datum], loss: LossConfig) -> dict[str, float]:
        metrics = {} if loss.loss == "cross_entropy" else self._check_sampler(data)
        if self.lockstep:
            self._replies = remembered(call for datum in data for call in datum.calls)
        limit = self.sampler.gap_limit
        if not data:
            return metrics
        # GSPO's range is narrower than 16-bit rounding, which would clip a third of the episodes at random.
        min_clip = limit / 4 if limit > FLOAT32_GAP else 0.0
        try:
            with self.sampler.learners_turn():
                metrics |= self.learner.forward_backward(data, loss, self.version, min_clip)
        except NotFinite:
            return metrics | {"not_finite": 1}
        require_small_gap(metrics, limit)
        return metrics

    def optim_step(self) -> dict[str, float]:
        with suppress(NotFinite), self.sampler.changing_to(self.version + 1):
            return self.learner.optim_step()
        return {"not_finite": 1}

    def save(self, position: Position) -> None:
        write_learner = self.learner.snapshot()
        replies = self._replies

        def write(folder: Path) -> None:
            write_learner(folder)
            if replies:
                write_json(folder / _REPLIES_FILE, {"tokens": list(map(ord, replies))})

        self.checkpoints.hold(position, write)
        if self.checkpoints.is_due():
            self.flush()

    def resume_from(self, checkpoint: Path) -> None:
        self.learner.load(checkpoint)
        if (checkpoint / _REPLIES_FILE).exists():
            self._replies = spell(read_json(checkpoint / _REPLIES_FILE)["tokens"])

    def flush(self) -> None:
        self.checkpoints.save_held()

    def publish(self, step: int, keep: int | None = None) -> None:
        self.version = step
        self._has_published = True
        folder = self.checkpoints.folder(step)
        if isinstance(self.sampler, VllmSampler) and not folder.exists():
            folder = self.checkpoints.lend_adapter(step, partial(save_adapter, self.learner.network))
        self.sampler.publish(step, folder)
        self.checkpoints.prune({keep, *self.sampler.versions_in_use()})

    def keeps(self, step: int) -> bool:
        return self.checkpoints.folder(step).exists()

    @contextmanager
    def at_checkpoint(self, step: int, latest: int) -> Iterator["LocalBackend"]:
        self.checkpoints.restore(step, self.learner.load)
        self.sampler.publish(step, self.checkpoints.folder(step))
        yield self
        self.checkpoints.restore(latest, self.learner.load)

    def fetch(self, position: Position) -> None:
        self.flush()

    def _check_sampler(self, data: Sequence[Datum]) -> dict[str, float]:
        """Compare sampler and learner on a short reply, if a step of RL trains on no token of the current weights."""
        calls = [call for datum in data for call in datum.calls]
        if not self._has_published or any(call.version == self.version for call in calls):
            return {}
        prompt = tuple(self.renderer.codec.encode(PROBE_TEXT)[:_CHECK_PROMPT])
        temperature = calls[0].temperature if calls else 1.0
        reply = self.sampler.sample(Request(prompt, _CHECK_REPLY, temperature, seed=self.version))
        with self.sampler.learners_turn():
            metrics = self.learner.compare([reply], self.version)
        require_small_gap(metrics, self.sampler.gap_limit)
        return metrics


@contextmanager
def load_backend(
    config: ModelConfig,
    plan: Plan,
    servers: Sequence[Replica],
    checkpoints: Checkpoints,
    say: Callable[[str], None],
    from_base: bool = True,
    processes: ProcessGroup | None = None,
    shaped_like: Path | None = None,
) -> Iterator[LocalBackend]:
    """Load the model and start its sampler, on the user's vLLM `servers` if there are any.

    Unless it is `from_base`, the LoRA begins as `checkpoints.origin`. It has the layers of the saved adapter
    `shaped_like`, if there is one.
    """
    needs = Needs.of(config)
    targets = saved_targets(shaped_like) if shaped_like else None
    for note in plan.notes:
        say(note)
    with ExitStack() as stack:
        if plan.placement.slots:
            try:
                servers = stack.enter_context(started_servers(plan, needs.sampling, checkpoints.run_folder, say))
            except DidNotStart as error:
                if plan.fsdp or not needs.leaves_sampler_to_us:
                    raise
                say(f"{error}\nSampling locally, which is slower.")
                plan = plan.without_vllm(needs.max_lag)
        if plan.placement.alternate:
            servers[0].client.sleep()
        where = f"on {', '.join(server.client.url for server in servers)}" if servers else "locally"
        shared = f", in {plan.processes} processes" if plan.processes > 1 else ""
        precision = config.quantize or plan.dtype
        say(f"Loading {plan.model} ({plan.device}, {precision}{shared}), sampling {where}, on {plan.engine}")
        if processes:
            processes.send("load", needs.model, plan, from_base, targets)
        renderer, network = _load_network(config, plan, targets)
        if network.why_no_engine:
            say(f"It runs on {describe_engine(network.device.type, network.why_no_engine)}.")
        if not from_base:
            try:
                load_adapter(network, checkpoints.origin)
            except Exception as error:
                raise EnvhubError(
                    f"Cannot read the adapter that the run starts from. {describe(error)[:200]}"
                ) from error
        learner = Learner(network, plan.token_budget, from_base, processes, renderer.codec.grammars)
        sampler: LocalSampler | VllmSampler
        lockstep = None
        if servers:
            sampler = _vllm_sampler(servers, learner, renderer, plan.placement.alternate, bool(config.quantize))
        else:
            sampler = LocalSampler(network, renderer.codec.decode)
            if config.quantize:  # Its kernels round differently for one token and for many.
                sampler.gap_limit = HALF_PRECISION_GAP
            # A GPU does not repeat itself in any case, and nor does a run whose steps overlap.
            if needs.concurrency and plan.device == "cpu" and plan.dtype != "float32" and not plan.max_lag:
                lockstep = needs.concurrency
        stack.callback(checkpoints.take_back_adapters)
        stack.callback(sampler.close)
        facts = {"trained_in": plan.dtype, "trained_on": torch.device(plan.device).type}
        yield LocalBackend(
            needs.model,
            plan.model,
            plan.max_lag,
            renderer,
            learner,
            sampler,
            checkpoints,
            facts,
            lockstep=lockstep,
            constrain=needs.constrain,
        )


def _vllm_sampler(
    servers: Sequence[Replica], learner: Learner, renderer: Renderer, alternate: bool, quantized: bool
) -> VllmSampler:
    network = learner.network
    return VllmSampler(
        servers,
        learner.logprobs,
        renderer.codec.encode(PROBE_TEXT),
        network.max_context,
        Alternation(servers[0], network) if alternate else None,
        quantized,
        learner_rounds=network.dtype != torch.float32,
    )


def _load_network(config: ModelConfig, plan: Plan, targets: dict[str, Any] | None) -> tuple[Renderer, Network]:
    device = torch.device(plan.device)
    if device.type == "cpu":
        keep_freed_memory()
    first = torch.device("cpu") if plan.fsdp else device
    model, renderer = load(plan.model, first, plan.dtype, config.template, bool(config.quantize))
    alpha = config.lora_alpha or 2 * config.lora_rank
    network = with_lora(model, config.lora_rank, alpha, config.seed, config.tree, plan.fuse_layers, targets)
    network.engine.shrink_base()
    if plan.checkpoint_activations:
        network.checkpoint_activations(spare_bytes(plan, config, Shape.of(network.base)))
    if plan.fsdp:
        network.shard(device, plan.processes)
    return renderer, network


def follow_leader(processes: TorchProcessGroup, own_loss: Any) -> Any:
    """Under torchrun, repeat each call to the first process's learner, on a share of the batch. Returns its result."""
    # The launcher signals every process, and the leader needs this one to finish its step.
    usual = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _, config, plan, from_base, targets = processes.receive()
        renderer, network = _load_network(config, plan, targets)
        learner = Learner(network, plan.token_budget, from_base, processes, renderer.codec.grammars)
        while (call := processes.receive())[0] != "end":
            method, optimizer, *arguments = call
            if method == "forward_backward":
                arguments[1] = arguments[1].part(LossConfig, loss=arguments[1].loss or own_loss)
            learner.set_optimizer(optimizer)
            with suppress(NotFinite):
                getattr(learner, method)(*arguments)
    finally:
        signal.signal(signal.SIGTERM, usual)
    return call[1]
