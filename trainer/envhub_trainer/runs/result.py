"""What a finished run reports."""

from dataclasses import dataclass
from pathlib import Path

from envhub.rollout.summary import Summary


@dataclass(frozen=True)
class TrainResult:
    run: str
    env: str
    labels: tuple[str, ...]
    model: str
    steps: int
    adapter: Path
    """A standard PEFT folder."""
    lora_rank: int
    split: str
    before: Summary
    after: Summary
    logprob_gap: float | None
    """The largest between sampler and learner, on any token of any step."""
    tokens: dict[str, int]
    """`tree` went through the learner, where `flat` would have without sharing."""
    warnings: list[str]
