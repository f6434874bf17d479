"""The interface to the model that a run trains, wherever it is."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from envhub.rollout.policy import Policy
from envhub_trainer.backends.checkpoints import Position
from envhub_trainer.config import LossConfig, OptimizerConfig
from envhub_trainer.learning.datum import Datum


class Backend(Protocol):
    model: str
    """The base model."""
    max_lag: int
    """How many versions behind the learner a rollout may be."""
    facts: dict[str, Any]
    """What the run should store about it."""

    @property
    def began_with_longer_prompts(self) -> bool:
        """Whether it is this run that made the model's prompts compact."""

    def policy(self, temperature: float, max_tokens: int, lane: int = 0, untrained: bool = False) -> Policy:
        """Return the published weights as a policy. Episodes of one `lane` share a server's prefix cache.

        An `untrained` policy has the prompts that the model had before this run, which may have made them compact.
        """

    def counting_episodes(self) -> AbstractContextManager[Callable[[int], None]]:
        """Give a function that is told how many episodes begin, or end if negative, for sampling in lockstep."""

    def set_optimizer(self, config: OptimizerConfig) -> None:
        """Choose how the next steps are applied. Call it before a step's `forward_backward`."""

    def forward_backward(self, data: Sequence[Datum], loss: LossConfig) -> dict[str, float]:
        """Add the gradient of the loss on `data`. One that is not finite is dropped, and counted as `not_finite`."""

    def optim_step(self) -> dict[str, float]:
        """Apply the gradient, if there is one."""

    def save(self, position: Position) -> None:
        """Commit the step, so that the run can resume from it. It may stay in memory until `flush`."""

    def flush(self) -> None:
        """Write the last step that was committed, unless the disk has it."""

    def publish(self, step: int, keep: int | None = None) -> None:
        """Sample from the step's weights, and drop old checkpoints other than `keep`."""

    def keeps(self, step: int) -> bool:
        """Tell whether an earlier step's weights can still be sampled from."""

    def at_checkpoint(self, step: int, latest: int) -> AbstractContextManager["Backend"]:
        """Give a backend whose policy is that step's, between steps. `latest` must be published again after it."""

    def fetch(self, position: Position) -> None:
        """Make sure that the run's own folder has the current checkpoint."""
