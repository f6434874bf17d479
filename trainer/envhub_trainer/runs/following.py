"""What every process but the first does under torchrun: the leader's passes, on its share of each batch."""

import signal
from typing import Any

from envhub.errors import EnvhubError
from envhub_trainer.learning.learner import Learner, Objective
from envhub_trainer.learning.losses import find_loss
from envhub_trainer.learning.team import Processes
from envhub_trainer.runs.assembly import load_network
from envhub_trainer.runs.result import TrainResult


def follow(team: Processes, own_loss: Any) -> TrainResult:
    """Returns the leader's result."""
    # The launcher signals every process, and the leader needs this one to finish its step.
    usual = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _, config, plan, from_base = _next(team)
        learner = Learner(load_network(config, plan)[1], plan.token_budget, from_base, team)
        while (order := _next(team))[0] != "end":
            name, first, *rest = order
            if name == "backward":
                first = Objective(**first | {"loss": first["loss"] or find_loss(own_loss)})
            getattr(learner, name)(first, *rest)
    finally:
        signal.signal(signal.SIGTERM, usual)
    result: TrainResult = order[1]
    return result


def _next(team: Processes) -> tuple[Any, ...]:
    try:
        return team.next_order()
    except RuntimeError:
        raise EnvhubError(f"Process {team.rank} stops, because the first has.") from None
