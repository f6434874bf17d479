"""envhub's GRPO trainer. The names in `__all__` are the public API."""

from typing import TYPE_CHECKING, Any

from envhub_trainer.runs.config import SftConfig, TrainConfig
from envhub_trainer.runs.result import SftResult, TrainResult
from envhub_trainer.runs.start import sft, train

if TYPE_CHECKING:
    from envhub_trainer.learning.losses import LossInput
    from envhub_trainer.outward import for_trl
else:

    def __getattr__(name: str) -> Any:
        # Loaded on first use, so that a wrong setting is reported before torch's seconds of import.
        if name == "LossInput":
            from envhub_trainer.learning.losses import LossInput

            return LossInput
        if name == "for_trl":
            from envhub_trainer.outward import for_trl

            return for_trl
        raise AttributeError(f"module 'envhub_trainer' has no attribute {name!r}")


__all__ = ["LossInput", "SftConfig", "SftResult", "TrainConfig", "TrainResult", "for_trl", "sft", "train"]
