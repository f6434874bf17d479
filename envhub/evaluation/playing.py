"""Playing episodes with any model, for their transcripts. Nothing is scored or stored."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from envhub.evaluation.contestants import ModelLike, contestant
from envhub.evaluation.policies import CONCURRENCY, open_policy
from envhub.evaluation.settings import EvalSettings
from envhub.hub.loading import EnvSource, environment
from envhub.rollout.plans import episodes_of_tasks, held_out_episodes
from envhub.rollout.runner import stream_episodes
from envhub.sdk.trajectory import Trajectory
from envhub.store.database import Store
from envhub.validation import validate


def play(
    env: EnvSource, /, model: ModelLike, tasks: Sequence[str] | None = None, **settings: Any
) -> Generator[Trajectory, None, None]:
    """Yield each episode as it ends. A failed one has an `error`. Closing the generator stops the rest.

    Args:
        env: A registered name, an `envhub.Env` class, or a function that makes an instance.
        model: What `--model` takes, or a function from an observation to a message.
        tasks: Tasks' ids. By default, those that `split` and `n` pick.
        **settings: As for `evaluate`.
    """
    chosen = validate(EvalSettings, settings, "Settings")
    loaded = environment(env, chosen.env)
    with Store() as store:
        who = contestant(model, loaded, chosen, store)
    if tasks is None:
        plan = held_out_episodes(loaded.tasks, chosen.split, chosen.n, chosen.seed, chosen.rollouts)
    else:
        plan = episodes_of_tasks([loaded.tasks.get(task).id for task in tasks], chosen.seed, chosen.rollouts)
    concurrency = chosen.concurrency or CONCURRENCY[who.player.kind]
    with (
        open_policy(who, None, chosen, set()) as policy,
        closing(stream_episodes(loaded.make, policy, plan, concurrency)) as stream,
    ):
        for _, trajectory in stream:
            yield trajectory
