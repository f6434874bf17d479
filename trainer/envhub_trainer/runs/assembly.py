"""Putting a run's parts together for this machine, and leaving it resumable however it ends."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from envhub.errors import InputError
from envhub.store.runs import run_folder
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model import hardware
from envhub_trainer.model.loading import load, with_lora
from envhub_trainer.model.network import Network
from envhub_trainer.runs.checkpoints import Checkpoints, Position
from envhub_trainer.runs.config import RunConfig, TrainConfig, model_name, stored_form
from envhub_trainer.runs.mixture import references
from envhub_trainer.runs.opening import OpenRun
from envhub_trainer.runs.progress import Progress
from envhub_trainer.runs.rig import Rig
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.sampler import Sampler
from envhub_trainer.sampling.vllm import PROBE_TEXT, VllmSampler
from envhub_trainer.sampling.vllm_client import VllmClient
from envhub_trainer.tokens.renderer import Renderer


@contextmanager
def assembled(
    run: OpenRun[RunConfig], client: VllmClient | None = None, notes: Mapping[str, Any] | None = None
) -> Iterator[Rig]:
    """`notes` are stored with the run's settings."""
    config, record = run.config, run.record
    checkpoints = Checkpoints(run_folder(record.name), config.keep_checkpoints)
    position = checkpoints.latest() if config.resume else Position()
    if isinstance(config, TrainConfig) and position.step > config.steps:
        raise InputError(f"The run {record.name!r} is already at step {position.step}. Ask for more with --steps.")
    if run.origin:
        checkpoints.keep_origin(run.origin.folder)
    origin = run.origin.name if run.origin else run.earlier.get("origin")
    model, renderer, network = _load(config, client, run.progress)
    sampler: Sampler
    if client:
        sampler = VllmSampler(client, network, renderer.codec.encode(PROBE_TEXT))
    else:
        sampler = LocalSampler(network, renderer.codec.decode)
    with closing(sampler):
        if origin:
            checkpoints.restore_origin(network)
        budget = config.token_budget or (8192 if network.device.type == "cuda" else 1024)
        learner = Learner(network, budget, from_base=not origin)
        folder = checkpoints.restore(position, learner) if config.resume else checkpoints.save(position, learner)
        stored = {**stored_form(config, run.env, model), "origin": origin, "references": references(run.env)}
        stored |= notes or {}
        rig = Rig(run, model, stored, renderer, sampler, learner, checkpoints, position)
        rig.note({})
        try:
            run.trackers.start(stored)
            sampler.publish(position.step, folder)
            yield rig
        except BaseException as error:
            record.end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            error.add_note(f"Step {checkpoints.latest().step} is saved. Continue with: {_how_to_resume(run, client)}")
            raise
        record.end("finished")


def _how_to_resume(run: OpenRun[RunConfig], client: VllmClient | None) -> str:
    command, name = run.config.command, run.record.name
    if run.env and not references(run.env):
        return f"{command}(..., run={name!r}, resume=True)"
    env = "".join(f" {shlex.quote(one)}" for one in references(run.env))
    server = f" --vllm-url {client.url}" if client else ""
    return f"envhub {command}{env} --run {name} --resume{server}"


def _load(config: RunConfig, client: VllmClient | None, progress: Progress) -> tuple[str, Renderer, Network]:
    device = hardware.pick_device(config.device)
    dtype = hardware.pick_dtype(config.dtype, device)
    on_gpu = device.type == "cuda"
    name = config.model or (client.base_source if client else hardware.pick_model(hardware.free_memory(device), dtype))
    name = model_name(name)
    progress.say(f"Loading {name} ({device}, {dtype}), sampling {f'on {client.url}' if client else 'locally'}")
    model, renderer = load(name, device, dtype, config.template)
    network = with_lora(model, config.lora_rank, config.lora_alpha or 2 * config.lora_rank, config.seed, config.tree)
    if on_gpu if config.checkpoint_activations is None else config.checkpoint_activations:
        network.checkpoint_activations()
    return name, renderer, network
