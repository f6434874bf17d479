"""Which episodes to play. Plans are pure, so a resumed run and a second model get the same ones."""

from envhub.rollout.runner import Episode
from envhub.sdk.seeds import derive_seed
from envhub.sdk.tasks import Split, TaskSet


def training_groups(
    tasks: TaskSet, run_seed: int, step: int, start: int, groups: int, size: int
) -> list[list[Episode]]:
    """One step's groups, from place `start` of the task stream. A group's rollouts share their task and seed."""
    plan = []
    for group in range(groups):
        task = tasks.at("train", start + group, shuffle=derive_seed("order", run_seed))
        seed = derive_seed("episode", run_seed, step, group)
        plan.append([Episode(task.id, seed, derive_seed(run_seed, step, group, rollout)) for rollout in range(size)])
    return plan


def held_out_episodes(tasks: TaskSet, split: Split, count: int) -> list[Episode]:
    """Up to `count` distinct tasks of a split, the same for every model and run."""
    chosen = [tasks.at(split, index) for index in range(min(count, tasks.count(split) or count))]
    return [Episode(task.id, derive_seed("held-out", task.id), derive_seed("sampling", task.id, 0)) for task in chosen]
