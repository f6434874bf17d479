"""Putting a run's model together on this machine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from envhub.errors import InputError
from envhub.store.runs import run_folder
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model import hardware
from envhub_trainer.model.loading import load, with_lora
from envhub_trainer.model.network import Network
from envhub_trainer.runs.checkpoints import Checkpoints
from envhub_trainer.runs.config import ModelConfig, RunConfig, TrainConfig, model_name
from envhub_trainer.runs.local_student import LocalStudent
from envhub_trainer.runs.opening import OpenRun
from envhub_trainer.runs.position import Position
from envhub_trainer.runs.rig import Rig
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.vllm import PROBE_TEXT, VllmSampler
from envhub_trainer.sampling.vllm_client import VllmClient
from envhub_trainer.tokens.renderer import Renderer


@contextmanager
def assembled(
    run: OpenRun[RunConfig], client: VllmClient | None = None, notes: Mapping[str, Any] | None = None
) -> Iterator[tuple[Rig, LocalStudent]]:
    """`notes` are stored with the run's settings."""
    config, name = run.config, run.record.name
    checkpoints = Checkpoints(run_folder(name), config.keep_checkpoints)
    position = checkpoints.latest() if config.resume else Position()
    if isinstance(config, TrainConfig) and position.step > config.steps:
        raise InputError(f"The run {name!r} is already at step {position.step}. Ask for more with --steps.")
    if run.origin:
        checkpoints.keep_origin(run.origin.folder)
    model, renderer, network = load_network(config, client, run.progress.say)
    with closing(sampler_for(network, renderer, client)) as sampler:
        if warm := run.origin or run.earlier.get("origin"):
            checkpoints.restore_origin(network)
        learner = Learner(network, token_budget(config, network), from_base=not warm)
        folder = checkpoints.restore(position, learner) if config.resume else checkpoints.save(position, learner)
        student = LocalStudent(model, config, renderer, sampler, learner, checkpoints)
        with Rig(run, student, position).running(notes or {}, f" --vllm-url {client.url}" if client else "") as rig:
            sampler.publish(position.step, folder)
            yield rig, student


def load_network(
    config: ModelConfig, client: VllmClient | None, say: Callable[[str], None]
) -> tuple[str, Renderer, Network]:
    device = hardware.pick_device(config.device)
    dtype = hardware.pick_dtype(config.dtype, device)
    on_gpu = device.type == "cuda"
    name = model_for(config, client)
    say(f"Loading {name} ({device}, {dtype}), sampling {f'on {client.url}' if client else 'locally'}")
    model, renderer = load(name, device, dtype, config.template)
    network = with_lora(model, config.lora_rank, config.lora_alpha or 2 * config.lora_rank, config.seed, config.tree)
    if on_gpu if config.checkpoint_activations is None else config.checkpoint_activations:
        network.checkpoint_activations()
    return name, renderer, network


def model_for(config: ModelConfig, client: VllmClient | None) -> str:
    if named := config.model or (client and client.base_source):
        return model_name(named)
    device = hardware.pick_device(config.device)
    return hardware.pick_model(hardware.free_memory(device), hardware.pick_dtype(config.dtype, device))


def sampler_for(network: Network, renderer: Renderer, client: VllmClient | None) -> LocalSampler | VllmSampler:
    if client:
        return VllmSampler(client, network, renderer.codec.encode(PROBE_TEXT))
    return LocalSampler(network, renderer.codec.decode)


def token_budget(config: ModelConfig, network: Network) -> int:
    return config.token_budget or (8192 if network.device.type == "cuda" else 1024)
