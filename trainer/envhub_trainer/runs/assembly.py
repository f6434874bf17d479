"""Putting a run's parts together for this machine, and leaving it resumable however it ends."""

from contextlib import closing

from envhub.errors import InputError
from envhub.hub.loading import Environment
from envhub.store.runs import RunLog, run_folder
from envhub_trainer.learning.learner import Learner, Objective
from envhub_trainer.learning.losses import find_loss
from envhub_trainer.model import hardware
from envhub_trainer.model.loading import load, with_lora
from envhub_trainer.model.network import Network
from envhub_trainer.runs.checkpoints import Checkpoints, Position
from envhub_trainer.runs.config import TrainConfig, model_name, stored_form
from envhub_trainer.runs.loop import Training
from envhub_trainer.runs.progress import Progress
from envhub_trainer.runs.result import TrainResult
from envhub_trainer.runs.trackers import Trackers
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.sampler import FLOAT32_GAP, Sampler
from envhub_trainer.sampling.vllm import PROBE_TEXT, VllmSampler
from envhub_trainer.sampling.vllm_client import VllmClient
from envhub_trainer.tokens.renderer import Renderer


def run_training(
    env: Environment,
    config: TrainConfig,
    record: RunLog,
    client: VllmClient | None,
    progress: Progress,
    trackers: Trackers,
) -> TrainResult:
    checkpoints = Checkpoints(run_folder(record.name), config.keep_checkpoints)
    position = checkpoints.latest() if config.resume else Position()
    if position.step > config.steps:
        raise InputError(f"The run {record.name!r} is already at step {position.step}. Ask for more with --steps.")
    model, renderer, network = _load(config, client, progress)
    sampler: Sampler
    if client:
        sampler = VllmSampler(client, network, renderer.codec.encode(PROBE_TEXT))
    else:
        sampler = LocalSampler(network, renderer.codec.decode)
    with closing(sampler):
        learner = _learner(config, network, sampler)
        folder = checkpoints.restore(position, learner) if config.resume else checkpoints.save(position, learner)
        stored = stored_form(config, env, model)
        record.begin(env.name, env.version, model, stored, position.step)
        resumed = f", from step {position.step}" if config.resume else ""
        progress.say(
            f"Run {record.name}: {config.steps} steps of {config.groups} x {config.group_size} episodes{resumed}"
        )
        try:
            trackers.start(stored)
            sampler.publish(position.step, folder)
            training = Training(
                env, config, renderer, sampler, learner, checkpoints, record, progress, trackers, position
            )
            result = training.run(model)
        except BaseException as error:
            record.end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            server = f" --vllm-url {client.url}" if client else ""
            again = f"envhub train {env.name} --run {record.name} --resume{server}"
            how = again if env.version else f"train(..., run={record.name!r}, resume=True)"
            error.add_note(f"Step {checkpoints.latest().step} is saved. Continue with: {how}")
            raise
        record.end("finished")
        return result


def _load(config: TrainConfig, client: VllmClient | None, progress: Progress) -> tuple[str, Renderer, Network]:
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


def _learner(config: TrainConfig, network: Network, sampler: Sampler) -> Learner:
    loss = find_loss(config.loss)
    # GSPO's range is narrower than 16-bit rounding, which would clip a third of the episodes at random.
    narrowest = sampler.gap_limit / 4 if sampler.gap_limit > FLOAT32_GAP else 0.0
    low = max(loss.clip[0], narrowest) if config.clip_low is None else config.clip_low
    high = max(loss.clip[1], narrowest) if config.clip_high is None else config.clip_high
    objective = Objective(loss, low, high, config.temperature, config.max_tokens, config.kl_weight)
    return Learner(network, objective, config.token_budget or (8192 if network.device.type == "cuda" else 1024))
