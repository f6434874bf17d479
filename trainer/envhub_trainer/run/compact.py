"""What a run with `compact` leaves out of its prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envhub.errors import InfrastructureError
from envhub.rollout.policy import Turn
from envhub.sdk.messages import Observation
from envhub.sdk.trajectory import Call
from envhub_trainer.mixture import held_out_plan
from envhub_trainer.tokens.compact import FixedPrompt

if TYPE_CHECKING:
    from envhub_trainer.run.run import Run

_TASKS_OF_A_SPLIT = 32
_MOST_REQUESTS = 2000


def fixed_prompt_of(run: "Run[Any]", saved: Path | None, requests: Sequence[Observation] = ()) -> FixedPrompt | None:
    """Return what the run leaves out, and tell the user.

    That is what the adapter `saved` left out, from which the run resumes or starts. Otherwise it is found in
    `requests`, or with none, in the first observations of the run's environment.
    """
    if not run.config.compact:
        return None
    fixed = FixedPrompt.read(saved) if saved else None
    if fixed is None and not run.config.resume:
        fixed = FixedPrompt.find(requests[:: len(requests) // _MOST_REQUESTS + 1] or _first_observations(run))
    if fixed is None:
        run.warn("compact has no effect: no system prompt and no set of tools is shared by half of the requests.")
    else:
        run.progress.say(f"Compact prompts leave out {fixed}")
    return fixed


def _first_observations(run: "Run[Any]") -> list[Observation]:
    """Start some episodes, and play none. Held-out tasks count too, since a line may vary only between splits."""
    assert run.env
    plan = [one for split in ("train", run.config.split) for one in held_out_plan(run.env, split, _TASKS_OF_A_SPLIT)]
    started = run.pool.run([(_stop, episode) for episode in plan])
    if not (seen := [trajectory.final for trajectory in started if trajectory.final]):
        run.require_usable(started)
    return seen


def _stop(turn: Turn) -> Call:
    raise InfrastructureError("Only the first observation is needed.")
