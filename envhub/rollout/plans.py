"""Which episodes to play. Plans are pure, so a resumed run and a second model get the same ones."""

from collections.abc import Collection, Sequence
from itertools import islice

from envhub.hashing import derive_seed
from envhub.rollout.runner import Episode
from envhub.sdk.tasks import ListedTasks, Split, TaskSet, cluster_of


def training_groups(
    tasks: TaskSet, run_seed: int, step: int, start: int, groups: int, size: int
) -> list[list[Episode]]:
    """One step's groups, from place `start` of the task stream. A group's rollouts share their task and seed."""
    drawn = (training_task(tasks, run_seed, start + group) for group in range(groups))
    return [training_group(task, run_seed, step, group, size) for group, task in enumerate(drawn)]


def training_task(tasks: TaskSet, run_seed: int, place: int) -> str:
    return tasks.at("train", place, shuffle=derive_seed("order", run_seed)).id


def training_group(task: str, run_seed: int, step: int, group: int, size: int) -> list[Episode]:
    seed = derive_seed("episode", run_seed, step, group)
    return [Episode(task, seed, derive_seed(run_seed, step, group, rollout)) for rollout in range(size)]


def held_out_episodes(
    tasks: TaskSet, split: Split, count: int, seed: int = 0, rollouts: int = 1, without: Collection[str] = ()
) -> list[Episode]:
    """Up to `count` distinct tasks of a split, each `rollouts` times in a row. Every model gets the same.

    The tasks whose ids are in `without` are passed over, so there may be none.
    """
    passed_over = frozenset(without)
    ids = (tasks.at(split, index, shuffle=seed).id for index in range(tasks.count(split) or count + len(passed_over)))
    kept = islice((task for task in ids if task not in passed_over), count)
    return episodes_of_tasks(list(kept), seed, rollouts)


def episodes_of_tasks(ids: list[str], seed: int, rollouts: int) -> list[Episode]:
    plan = []
    for task in ids:
        # 53 bits, so that an exported result survives tools that read JSON numbers as doubles.
        world = derive_seed("held-out", task, seed) >> 10
        plan += [Episode(task, world, derive_seed("sampling", task, seed, rollout)) for rollout in range(rollouts)]
    return plan


def beside_neighbours(tasks: ListedTasks, ids: Sequence[str], neighbours: int) -> list[int]:
    """Return the indexes of `ids` in runs of so many adjacent tasks, with the runs as shuffled as `ids` are.

    Tasks of one cluster, or listed side by side, tend to open with the same tools or document. Played together, they
    find that text in the model's cache.
    """
    places = {task.id: (cluster_of(task) or "", number) for number, task in enumerate(tasks)}
    indexes = sorted(range(len(ids)), key=lambda index: places[ids[index]])
    runs = [indexes[start : start + neighbours] for start in range(0, len(indexes), neighbours)]
    return [index for run in sorted(runs) for index in run]
