"""Putting a run's model together on this machine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from envhub.errors import InputError
from envhub.store.runs import run_folder
from envhub_trainer.learning.learner import Learner
from envhub_trainer.learning.team import Team
from envhub_trainer.model.loading import load, with_lora
from envhub_trainer.model.network import Network
from envhub_trainer.model.process import keep_freed_memory
from envhub_trainer.runs.checkpoints import Checkpoints
from envhub_trainer.runs.config import ModelConfig, RunConfig, TrainConfig
from envhub_trainer.runs.local_student import LocalStudent
from envhub_trainer.runs.opening import OpenRun
from envhub_trainer.runs.planning import Plan, make_plan
from envhub_trainer.runs.position import Position
from envhub_trainer.runs.resuming import flags_chosen_anew
from envhub_trainer.runs.rig import Rig
from envhub_trainer.runs.servers import started_servers
from envhub_trainer.sampling.alternation import Alternation
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.replica import Replica
from envhub_trainer.sampling.sampler import HALF_PRECISION_GAP
from envhub_trainer.sampling.vllm import PROBE_TEXT, VllmSampler
from envhub_trainer.tokens.renderer import Renderer


@dataclass(frozen=True)
class Parts:
    renderer: Renderer
    learner: Learner
    sampler: LocalSampler | VllmSampler


@contextmanager
def assembled(
    run: OpenRun[RunConfig],
    given: Sequence[Replica] = (),
    notes: Mapping[str, Any] | None = None,
    team: Team | None = None,
) -> Iterator[tuple[Rig, LocalStudent]]:
    """`given` are the user's vLLM servers. `notes` are stored with the run's settings."""
    config, name = run.config, run.record.name
    checkpoints = Checkpoints(run_folder(name), config.keep_checkpoints)
    position = checkpoints.latest() if config.resume else Position()
    if isinstance(config, TrainConfig) and position.step > config.steps:
        raise InputError(f"The run {name!r} is already at step {position.step}. Ask for more with --steps.")
    if run.origin:
        checkpoints.keep_origin(run.origin.folder)
    plan = make_plan(config, given[0].client.base_source if given else None)
    warm = checkpoints.restore_origin if run.origin or run.earlier.get("origin") else None
    with loaded(config, plan, given, run_folder(name), run.progress.say, warm, team) as parts:
        learner = parts.learner
        folder = checkpoints.restore(position, learner) if config.resume else checkpoints.save(position, learner)
        student = LocalStudent(plan.model, config, parts.renderer, parts.sampler, learner, checkpoints)
        facts = {"trained_in": plan.dtype, **(notes or {})}
        urls, backend = (config.vllm_url, config.backend) if isinstance(config, TrainConfig) else ((), None)
        again = flags_chosen_anew(urls, backend, config.ray)
        with Rig(run, student, position, plan.max_lag).running(facts, again) as rig:
            parts.sampler.publish(position.step, folder)
            yield rig, student


@contextmanager
def loaded(
    config: ModelConfig,
    plan: Plan,
    given: Sequence[Replica],
    logs: Path,
    say: Callable[[str], None],
    warm: Callable[[Network], None] | None = None,
    team: Team | None = None,
) -> Iterator[Parts]:
    """`warm` gives the LoRA its first weights."""
    with ExitStack() as stack:
        replicas = stack.enter_context(started_servers(plan, config, logs, say)) if plan.placement.slots else given
        if plan.placement.alternate:
            replicas[0].client.sleep()
        where = f"on {', '.join(one.client.url for one in replicas)}" if replicas else "locally"
        shared = f", in {plan.processes} processes" if plan.processes > 1 else ""
        say(f"Loading {plan.model} ({plan.device}, {config.quantize or plan.dtype}{shared}), sampling {where}")
        if team:
            own = ModelConfig(**{key: getattr(config, key) for key in ModelConfig.model_fields})
            team.order("load", own, plan, warm is None)
        renderer, network = load_network(config, plan)
        if warm:
            warm(network)
        learner = Learner(network, plan.token_budget, warm is None, team)
        sampler: LocalSampler | VllmSampler
        if replicas:
            alternation = Alternation(replicas[0], network) if plan.placement.alternate else None
            probe, quantized = renderer.codec.encode(PROBE_TEXT), bool(config.quantize)
            sampler = VllmSampler(replicas, learner.logprobs, probe, network.max_context, alternation, quantized)
        else:
            kept_tokens = plan.token_budget if isinstance(config, TrainConfig) and config.reuse_activations else 0
            sampler = LocalSampler(network, renderer.codec.decode, kept_tokens=kept_tokens)
            if config.quantize:  # Its kernels round differently for one token and for many.
                sampler.gap_limit = HALF_PRECISION_GAP
        yield Parts(renderer, learner, stack.enter_context(closing(sampler)))


def load_network(config: ModelConfig, plan: Plan) -> tuple[Renderer, Network]:
    device = torch.device(plan.device)
    if device.type == "cpu":
        keep_freed_memory()
    first = torch.device("cpu") if plan.fsdp else device
    model, renderer = load(plan.model, first, plan.dtype, config.template, bool(config.quantize))
    fuse = config.fuse_layers and not plan.checkpoint_activations and not plan.fsdp  # Or its copy is made in vain.
    alpha = config.lora_alpha or 2 * config.lora_rank
    network = with_lora(model, config.lora_rank, alpha, config.seed, config.tree, fuse)
    if network.fused:
        network.fused.halve_base()
    if plan.checkpoint_activations:
        network.checkpoint_activations()
    if plan.fsdp:
        network.shard(device, plan.processes)
    return renderer, network
