"""What a run or a server will do on this machine."""

import math
import os
from dataclasses import dataclass, field, replace

import torch

from envhub.errors import InputError
from envhub_trainer.backends.vllm_servers import max_model_len
from envhub_trainer.config import ModelConfig, RunConfig, SamplingConfig, TrainConfig, model_name
from envhub_trainer.hardware import devices
from envhub_trainer.hardware.launch import processes
from envhub_trainer.hardware.memory import Shape, learner_bytes
from envhub_trainer.hardware.placement import GIB, Gpu, Placement, place
from envhub_trainer.model.loading import skeleton
from envhub_trainer.sampling.vllm.process import COMMAND_VARIABLE, find_command

# A generous guess at an episode's first prompt, and at what the environment says each turn.
_FIRST_PROMPT_TOKENS, _OBSERVATION_TOKENS = 2048, 768
_FEWEST_TOKENS = 512
_VLLM_CAPABILITY = (7, 5)
_MOST_LORAS = 4
_NARROWEST_MIXED = 256
"""A narrower model spends too little of its time on products to gain from 16 bits."""


@dataclass(frozen=True)
class Plan:
    model: str
    device: str
    dtype: str
    token_budget: int
    checkpoint_activations: bool
    processes: int
    fsdp: bool
    backend: str = "local"
    max_lag: int = 0
    placement: Placement = field(default_factory=lambda: Placement(()))
    """Of the vLLM servers that envhub starts."""
    vllm_command: tuple[str, ...] = ()
    vllm_context: int | None = None
    vllm_loras: int = _MOST_LORAS
    """How many adapters one of its batches may mix."""
    notes: tuple[str, ...] = ()
    """What goes unused and why, for the user."""


def make_plan(
    config: ModelConfig, served: str | None = None, began_in: str | None = None, max_turns: int | None = None
) -> Plan:
    """Decide the model, the precision and the sampler. `served` is the model of a vLLM that is already running.

    `max_turns` is the environment's. A plan that cannot fit is refused, when only the model's config is downloaded.
    """
    device = devices.pick_device(config.device)
    dtype, on_gpu = devices.pick_dtype(config.dtype, device, began_in), device.type == "cuda"
    if device.index is not None and processes() > 1:
        raise InputError("Each process takes the GPU of its rank. Leave out `device`, and set CUDA_VISIBLE_DEVICES.")
    fsdp = getattr(config, "fsdp", None)
    plan = Plan(
        model=model_name(config.model or served or devices.pick_model(devices.free_memory(device), dtype)),
        device=str(device),
        dtype=dtype,
        token_budget=config.token_budget or (8192 if on_gpu else 1536),
        checkpoint_activations=on_gpu if config.checkpoint_activations is None else config.checkpoint_activations,
        processes=processes(),
        fsdp=processes() > 1 and (os.environ.get("ACCELERATE_USE_FSDP") == "true" if fsdp is None else fsdp),
    )
    if config.device == "auto" and not on_gpu:
        plan = _noting(plan, devices.why_no_gpu())
    shape = Shape.of(model := skeleton(plan.model))
    # Rounding weights that are stored more finely would undo a merged adapter.
    if model.config.dtype == torch.bfloat16 and _mixes_on_cpu(config, plan, shape, began_in):
        plan = replace(plan, dtype="mixed")
    _require_room(plan, config, shape)
    if not isinstance(config, SamplingConfig):
        return plan
    plan = _with_sampler(plan, config, config, shape, max_turns)
    if on_gpu and not config.vllm_url and device.index is None:
        plan = _noting(plan, _idle_gpus(plan, can_share=isinstance(config, TrainConfig)))
    if plan.fsdp and (plan.backend == "local" or plan.placement.alternate or config.quantize):
        raise InputError(
            "With fsdp no process holds the whole model. It needs vLLM with memory of its own, and no 4-bit base."
        )
    if not isinstance(config, TrainConfig):  # A server's batches mix its users' adapters, whatever its own max_lag.
        return plan
    resident = on_gpu and bool(plan.placement.slots) and not plan.placement.alternate
    lag = 0 if plan.placement.alternate else int(resident) if config.max_lag is None else config.max_lag
    return replace(plan, max_lag=lag, vllm_loras=min(lag + 1, _MOST_LORAS))


def _mixes_on_cpu(config: ModelConfig, plan: Plan, shape: Shape, began_in: str | None) -> bool:
    """Tell whether `auto` means mixed here. It does only where sampling in lockstep makes that repeat."""
    if config.dtype != "auto" or plan.device != "cpu" or not isinstance(config, RunConfig):
        return False
    if isinstance(config, SamplingConfig) and (config.vllm_url or _asks_for_vllm(config) or config.vllm_command):
        return False
    if config.quantize or (config.resume and began_in != "mixed"):
        return False
    return shape.width >= _NARROWEST_MIXED and devices.cpu_has_bfloat16()


def _asks_for_vllm(sampling: SamplingConfig) -> bool:
    return sampling.backend == "vllm" or bool(sampling.alternate)


def _noting(plan: Plan, note: str | None) -> Plan:
    return replace(plan, notes=(*plan.notes, note)) if note else plan


def _require_room(plan: Plan, config: ModelConfig, shape: Shape) -> None:
    """Refuse a learner that could not run even a short pass."""
    device, least = torch.device(plan.device), estimate(replace(plan, token_budget=_FEWEST_TOKENS), config, shape)
    if device.type == "cuda":
        gpu = visible_gpus()[device.index or 0]
        will_sleep = isinstance(config, SamplingConfig) and config.alternate and config.vllm_url
        needed, room, where = sum(least.values()), gpu.total if will_sleep else gpu.free, gpu.name
    else:
        needed, room, where = least["weights"] + least["lora"], devices.host_memory()[1], "this machine"
    if needed > room:
        raise InputError(
            f"{plan.model} needs at least {needed / GIB:.1f} GiB to train in {config.quantize or plan.dtype}, and "
            f"{where} has {room / GIB:.1f}. Choose a smaller model, or try -o quantize=4bit, or fsdp on several GPUs."
        )


def _with_sampler(
    plan: Plan, config: ModelConfig, sampling: SamplingConfig, shape: Shape, max_turns: int | None
) -> Plan:
    if sampling.vllm_url:
        return replace(plan, backend="vllm", placement=Placement((), bool(sampling.alternate)))
    asked = _asks_for_vllm(sampling)
    if sampling.backend == "local" or not (asked or plan.device.startswith("cuda") or sampling.vllm_command):
        return plan
    command, context = find_command(sampling.vllm_command), max_model_len(config.max_context, shape.context)
    try:
        if not command:
            raise InputError(
                "vLLM is not installed. Run `python -m venv ~/vllm && ~/vllm/bin/pip install vllm`, and set "
                f"{COMMAND_VARIABLE}=~/vllm. Or give a running server's address with --vllm-url."
            )
        episode = _episode_tokens(config, context, max_turns)
        longest = plan.token_budget if sampling.alternate is False else max(plan.token_budget, episode)
        learner = sum(estimate(replace(plan, token_budget=longest), config, shape).values())
        placement = _place(plan, learner, 2 * shape.parameters, 2 * shape.cached * context, sampling.alternate)
    except InputError as error:
        if asked:
            raise
        # The local sampler needs no second copy of the weights.
        return _noting(plan, f"Sampling locally, which is slower. {error}")
    return replace(plan, backend="vllm", placement=placement, vllm_command=tuple(command), vllm_context=context)


def _episode_tokens(config: ModelConfig, context: int, max_turns: int | None) -> int:
    """Return the length of the longest episode that the learner keeps room for."""
    if config.max_context or not max_turns or not isinstance(config, TrainConfig):
        return context
    return min(context, _FIRST_PROMPT_TOKENS + max_turns * (config.max_tokens + _OBSERVATION_TOKENS))


def _place(plan: Plan, learner: int, weights: int, cache: int, alternate: bool | None) -> Placement:
    device = torch.device(plan.device)
    gpus, first = visible_gpus() if device.type == "cuda" else [], device.index or 0
    if gpus and torch.cuda.get_device_capability(first) < _VLLM_CAPABILITY:
        raise InputError(f"vLLM needs a GPU of compute capability 7.5 or more, and {gpus[first].name} is older.")
    taken = range(first, first + _local_learners())
    learners = [gpu for index, gpu in enumerate(gpus) if index in taken]
    spare = [gpu for index, gpu in enumerate(gpus) if index not in taken]
    return place(learners, spare, learner, weights, cache, alternate, devices.host_memory()[0])


def _local_learners() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _idle_gpus(plan: Plan, can_share: bool) -> str | None:
    ids, learners = [gpu.id for gpu in visible_gpus()], _local_learners()
    if not (idle := set(ids[learners:]) - {gpu for slot in plan.placement.slots for gpu in slot.gpus}):
        return None
    wanted = len(ids) // 2 if plan.backend == "vllm" else len(ids)
    cure = f" To use them, start more learners: torchrun --nproc-per-node {wanted} -m envhub -- train …"
    return f"{len(idle)} of {len(ids)} GPUs stay idle." + cure * (can_share and wanted > learners)


def estimate(plan: Plan, config: ModelConfig, shape: Shape) -> dict[str, int]:
    """Estimate the bytes for each process of the learner, by part."""
    itemsize, shards = getattr(torch, devices.weight_dtype(plan.dtype)).itemsize, plan.processes if plan.fsdp else 1
    sizes = itemsize, config.lora_rank, plan.token_budget
    return learner_bytes(shape, *sizes, plan.checkpoint_activations, bool(config.quantize), shards)


def spare_bytes(plan: Plan, config: ModelConfig, shape: Shape) -> float:
    """Return what a pass may fill with activations before it recomputes any. Beside vLLM, that is only its estimate."""
    if config.checkpoint_activations:
        return 0
    return math.inf if plan.backend == "local" else estimate(plan, config, shape)["activations"]


def visible_gpus() -> list[Gpu]:
    ids = [word.strip() for word in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if word.strip()]
    gpus = []
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        gpus.append(Gpu(ids[index] if ids else str(index), torch.cuda.get_device_name(index), total, free))
    return gpus
