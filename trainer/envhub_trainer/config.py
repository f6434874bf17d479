"""The trainer's settings. Each part is a class of its own, and a command's config joins parts under flat keys."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    field_serializer,
    field_validator,
    model_validator,
)

from envhub.errors import InputError, did_you_mean
from envhub.llm.config import EndpointConfig, split_model_url
from envhub.parts.ranking import RankingJudge
from envhub.rollout.pool import DEFAULT_ENV_TIMEOUT, EnvTimeout
from envhub.validation import plain_url

LOSS_NAMES = ("grpo", "dapo", "dr_grpo", "gspo", "cispo")
FEWEST_CHECKS = 6
"""As many held-out checks as a forecast needs."""


def _without_secret(name: str) -> str:
    if url := split_model_url(name)[1]:
        plain_url(url)
    return name


TeacherName = Annotated[str, Field(min_length=1), AfterValidator(_without_secret)]
Part = TypeVar("Part", bound="ConfigPart")


class ConfigPart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def part(self, kind: type[Part], **changes: Any) -> Part:
        """Return the settings of one of this config's parts, with `changes`."""
        return kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields} | changes)


class ModelConfig(ConfigPart):
    """The model, its LoRA and the hardware, in a run or in a server."""

    model: str | None = Field(default=None, min_length=1)
    template: dict[str, JsonValue] = {}
    lora_rank: int = Field(default=16, ge=1, le=512)
    lora_alpha: float | None = Field(default=None, gt=0)
    seed: int = 0
    max_context: int | None = Field(default=None, ge=2)

    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:[0-9]{1,2})?)$")
    dtype: Literal["auto", "float32", "mixed", "float16", "bfloat16"] = "auto"
    quantize: Literal["4bit"] | None = None
    token_budget: int | None = Field(default=None, ge=1)
    tree: bool = True
    fuse_layers: bool = True
    checkpoint_activations: bool | None = None


class SamplingConfig(ConfigPart):
    """Where replies are drawn, in a run or in a server."""

    backend: Literal["local", "vllm"] | None = None
    vllm_url: tuple[str, ...] = Field(default=(), max_length=256)
    vllm_command: str | None = Field(default=None, pattern=r"\S")
    vllm_args: str = ""
    vllm_timeout: float = Field(default=600.0, gt=0, le=86_400)
    alternate: bool | None = None

    @field_validator("vllm_url", mode="before")
    @classmethod
    def _one_or_several(cls, urls: Any) -> Any:
        return (urls,) if isinstance(urls, str) else urls or ()

    @field_validator("vllm_url")
    @classmethod
    def _plain_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(plain_url, urls)))

    @field_validator("vllm_args", "vllm_command")
    @classmethod
    def _no_secret_or_address(cls, text: str | None) -> str | None:
        for word in shlex.split(text or ""):
            if (flag := word.partition("=")[0].replace("_", "-")) in ("--api-key", "--hf-token"):
                raise ValueError(f"settings are stored, so give {flag} as VLLM_API_KEY or HF_TOKEN")
            if flag in ("--host", "--port"):
                raise ValueError(f"envhub chooses {flag}. For an address of your own, start vLLM and give --vllm-url")
        return text

    @model_validator(mode="after")
    def _one_sampler(self) -> Self:
        if self.backend == "local" and self.vllm_url:
            raise ValueError("the local backend takes no vllm_url. Leave one of them out")
        if self.alternate and (self.backend == "local" or len(self.vllm_url) > 1):
            raise ValueError("alternate is for a learner that shares its GPU with one vLLM")
        return self


class LossConfig(ConfigPart):
    """What `forward_backward` minimises."""

    loss: str | Callable[..., Any] = "dapo"
    clip_low: float | None = Field(default=None, ge=0, le=1)
    clip_high: float | None = Field(default=None, ge=0)
    kl_weight: float = Field(default=0.0, ge=0)
    entropy_weight: float = Field(default=0.0, ge=0)
    spread_weight: float = Field(default=0.0, ge=0)
    max_tokens: int = Field(default=256, ge=1, le=10_000_000)


class OptimizerConfig(ConfigPart):
    """How `optim_step` applies the gradient."""

    learning_rate: float = Field(default=5e-5, gt=0, le=1)
    max_grad_norm: float = Field(default=1.0, gt=0)
    natural_step: float = Field(default=0.0, ge=0, le=1)


class MuonConfig(OptimizerConfig):
    """Has `optim_step` use Muon, in place of AdamW."""


class HeldOutConfig(ConfigPart):
    """How a run is scored."""

    split: Literal["val", "test"] = "val"
    eval_tasks: int = Field(default=200, ge=1, le=1_000_000)
    eval_temperature: float = Field(default=0.0, ge=0, le=10)
    eval_every: int | None = Field(default=0, ge=0)

    def steps_between_checks(self, steps: int) -> int:
        """Return `eval_every`, or with none, what gives a run of `steps` at least six checks. 0 is for none between."""
        return steps // (FEWEST_CHECKS - 1) if self.eval_every is None else self.eval_every


class PoolConfig(ConfigPart):
    """Where a run's episodes are played."""

    concurrency: int = Field(default=256, ge=1, le=4096)
    env_timeout: EnvTimeout = DEFAULT_ENV_TIMEOUT
    ray: str | None = Field(default=None, min_length=1)
    ray_workers: int | None = Field(default=None, ge=1, le=4096)


class RolloutConfig(ConfigPart):
    """The groups that each step of GRPO plays, and who scores them."""

    groups: int = Field(default=4, ge=1, le=4096)
    group_size: int = Field(default=8, ge=2, le=1024)
    temperature: float = Field(default=1.0, ge=0.05, le=10)
    spare_groups: int | None = Field(default=None, ge=0, le=65_536)
    opening_steps: int = Field(default=0, ge=0)
    opening_turns: int = Field(default=1, ge=1)
    max_lag: int | None = Field(default=None, ge=0, le=64)
    judge: RankingJudge | None = None
    judge_weight: float = Field(default=1.0, gt=0, le=1)


class WarmStartConfig(ConfigPart):
    """Whether a run imitates the expert before RL, and how. Each setting is the `sft` one of that name."""

    warm_start: Literal["auto"] | bool = "auto"
    warm_start_tasks: int = Field(default=500, ge=1, le=1_000_000)
    warm_start_epochs: int = Field(default=1, ge=1, le=1000)
    warm_start_batch_size: int = Field(default=8, ge=1, le=65_536)
    warm_start_learning_rate: float = Field(default=5e-4, gt=0, le=1)
    warm_start_optimizer: Literal["adamw", "muon"] = "adamw"


IMITATION_SETTINGS = {name: name.removeprefix("warm_start_") for name in list(WarmStartConfig.model_fields)[1:]}
"""Their names in `train`, and in `sft`."""


class TeacherConfig(ConfigPart):
    """Who teaches on the student's own episodes, and how much that counts beside the reward."""

    teacher: TeacherName | None = None
    teacher_weight: float = Field(default=1.0, ge=0, le=1)
    teacher_endpoint: EndpointConfig = EndpointConfig()


class RunConfig(PoolConfig, HeldOutConfig, ModelConfig):
    """What every kind of run has. Only the settings that are set override a recipe, and the defaults for the model."""

    method: ClassVar[str]
    command: ClassVar[str]
    fixed: ClassVar[tuple[str, ...]] = (
        *("env", "seed", "model", "template", "lora_rank", "lora_alpha", "quantize", "compact", "constrain"),
        *("split", "eval_tasks", "eval_temperature"),
    )
    """What a resumed run cannot change: its weights would not fit, or its scores would not compare."""

    run: str | None = None
    resume: bool = False
    minutes: float | None = Field(default=None, gt=0, le=1e7)
    env: dict[str, Any] = {}
    max_tokens: int = Field(default=256, ge=1, le=10_000_000)
    compact: bool = False
    constrain: bool = False
    shorten: bool = False
    keep_checkpoints: int = Field(default=2, ge=1)
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()

    @property
    def sampling(self) -> SamplingConfig:
        """Where its replies are drawn."""
        return SamplingConfig()

    @property
    def is_on_server(self) -> bool:
        return False

    @property
    def mixture_weights(self) -> Mapping[str, float]:
        return {}

    @property
    def begins_by_imitating(self) -> bool:
        """Whether its first step is a warm start, with no teacher after it."""
        return False

    @classmethod
    def from_advice(cls, advice: Mapping[str, Any]) -> dict[str, Any]:
        """Return this command's share of a recipe or of `recommended`, which are written for `train`."""
        raise NotImplementedError


class UpdateConfig(OptimizerConfig, LossConfig):
    """What one GRPO step depends on, in a run or in a server's job."""

    scale_advantages: bool | None = None

    @property
    def scales_advantages(self) -> bool:
        return self.loss != "dr_grpo" if self.scale_advantages is None else self.scale_advantages

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, loss: Any) -> Any:
        if isinstance(loss, str) and (loss := loss.lower()) not in LOSS_NAMES:
            raise ValueError(f"choose one of {', '.join(LOSS_NAMES)}.{did_you_mean(loss, LOSS_NAMES)}")
        return loss

    @field_serializer("loss", "credit", check_fields=False)
    def _function_name(self, given: Any) -> str:
        return given if isinstance(given, str) else f"custom:{getattr(given, '__name__', type(given).__name__)}"


class TrainConfig(TeacherConfig, WarmStartConfig, RolloutConfig, UpdateConfig, SamplingConfig, RunConfig):
    """docs/training.md explains each setting."""

    method = "grpo"
    command = "train"
    fixed = (*RunConfig.fixed, "weights")

    weights: dict[str, Annotated[float, Field(gt=0, le=1e6)]] = {}
    steps: int = Field(default=50, ge=0, le=10_000_000)
    credit: str | Callable[..., Any] = "episode"
    entropy_floor: float | None = Field(default=None, ge=0, le=20)
    natural_after: int = Field(default=0, ge=0)

    patience: int | None = Field(default=None, ge=1)
    max_error_rate: float = Field(default=0.5, ge=0, le=1)
    eval_every: int | None = Field(default=None, ge=0)

    fsdp: bool | None = None
    server: str | None = None

    @property
    def sampling(self) -> SamplingConfig:
        return self.part(SamplingConfig)

    @property
    def is_on_server(self) -> bool:
        return bool(self.server)

    @property
    def mixture_weights(self) -> Mapping[str, float]:
        return self.weights

    @property
    def begins_by_imitating(self) -> bool:
        return self.warm_start is True and not self.server and not self.teacher

    @classmethod
    def from_advice(cls, advice: Mapping[str, Any]) -> dict[str, Any]:
        for_sft = advice.get("sft", {})
        imitation = {name: for_sft[short] for name, short in IMITATION_SETTINGS.items() if short in for_sft}
        return imitation | {name: value for name, value in advice.items() if name != "sft"}

    def imitation(self) -> "SftConfig":
        """Return the settings of the warm start."""
        shared = {name: getattr(self, name) for name in RunConfig.model_fields}
        own = {short: getattr(self, name) for name, short in IMITATION_SETTINGS.items()}
        return SftConfig.model_construct(**shared, **own)

    @field_validator("credit")
    @classmethod
    def _known_credit(cls, credit: Any) -> Any:
        if isinstance(credit, str) and credit not in ("episode", "turn"):
            raise ValueError("choose episode or turn, or from Python give a function")
        return credit

    @field_validator("server")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        return url and plain_url(url)

    @model_validator(mode="after")
    def _one_backend(self) -> Self:
        if self.alternate and self.max_lag:
            raise ValueError("a learner and a sampler that alternate cannot overlap. Leave out max_lag")
        if self.server and self.compact:
            raise ValueError("a server cannot train with compact prompts. Give -o compact=false, or leave out server")
        if self.server and (self.vllm_url or self.backend):
            raise ValueError("with a server, it is the server that samples. Leave out backend and vllm_url")
        return self


class SftConfig(EndpointConfig, RunConfig):
    """docs/training.md explains each setting."""

    method = command = "sft"
    fixed = (
        *RunConfig.fixed,
        *("teacher", "data", "tasks", "rollouts", "min_reward", "epochs", "steps", "batch_size", "optimizer"),
    )

    teacher: TeacherName | None = None
    tasks: int = Field(default=500, ge=1, le=1_000_000)
    rollouts: int = Field(default=1, ge=1, le=1024)
    min_reward: float | None = None
    data: Path | None = None
    encoding: str | None = Field(default=None, min_length=1)

    epochs: int = Field(default=1, ge=1, le=1000)
    steps: int | None = Field(default=None, ge=1, le=10_000_000)
    batch_size: int = Field(default=8, ge=1, le=65_536)
    learning_rate: float = Field(default=5e-4, gt=0, le=1)
    max_grad_norm: float = Field(default=1.0, gt=0)
    optimizer: Literal["adamw", "muon"] = "adamw"

    @classmethod
    def from_advice(cls, advice: Mapping[str, Any]) -> dict[str, Any]:
        # A step of `sft` is one batch, so `train`'s eval_every would score it far too often.
        shared = {name: advice[name] for name in RunConfig.model_fields.keys() & advice.keys() - {"eval_every"}}
        imitation = {short: advice[name] for name, short in IMITATION_SETTINGS.items() if name in advice}
        return layered(shared, imitation, advice.get("sft", {}))

    @field_validator("data")
    @classmethod
    def _absolute(cls, file: Path | None) -> Path | None:
        return file and file.expanduser().absolute()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.data and self.teacher:
            raise ValueError("give a teacher or a data file, not both")
        return self


def model_name(name: str) -> str:
    """A folder becomes absolute: the adapter records its base, and must load from any working folder."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. The tables `env` and `template` merge key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = {**merged[key], **value} if both_tables else value
    return merged


def normalized(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Read `Learning-Rate` as `learning_rate`, as people write keys both ways."""
    keys: dict[str, str] = {}
    for key in settings:
        if (first := keys.setdefault(key.strip().lower().replace("-", "_"), key)) != key:
            raise InputError(f"{first!r} and {key!r} are the same setting. Remove one.")
    return {name: settings[key] for name, key in keys.items()}
