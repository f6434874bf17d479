"""Which of an environment's advice holds for a run: its `recommended` for every model, and a recipe for one."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from envhub.errors import InputError
from envhub.hub.loading import Environment
from envhub.hub.recipes import Recipe, recipe_for
from envhub_trainer.config import RunConfig, layered, normalized

_NO_LONGER_READ = ("env", "constrained", "warm_started")
_NEED_IMITATION = {"compact", "opening_steps"}
"""Nothing else would teach the tools that a compact prompt leaves out, or the turns that follow an opening."""
_RATE_OF_OPTIMIZER = {"optimizer": "learning_rate", "warm_start_optimizer": "warm_start_learning_rate"}

log = logging.getLogger(__name__)


def choose_recipe(recipes: Sequence[Recipe], model: str, constrain: bool | None) -> Recipe | None:
    """Return the model's first recipe, or if the run's `constrain` is decided, its first that agrees with that."""
    agreeing = [recipe for recipe in recipes if recipe.settings.get("constrain", False) == constrain]
    return recipe_for([*agreeing, *recipes], model)


def advice_for(env: Environment, recipe: Recipe | None, asked: RunConfig, goes_on: bool) -> dict[str, Any]:
    """Return the settings that the environment advises. A run `goes_on` if it starts from another's weights."""
    kind = type(asked)
    tuned = kind.from_advice(normalized(recipe.settings)) if recipe else {}
    if recipe and "env" in tuned:
        raise InputError(
            f"A recipe never changes the task, and {env.name}'s recipe {recipe.name} has an [env] table. Move those "
            "settings to --set, or make them the environment's defaults."
        )
    advice = layered(kind.from_advice(_recommended(env)), tuned)
    given = {name: getattr(asked, name) for name in asked.model_fields_set}
    # The run that it starts from may have been the warm start, and one step has no room for that and for RL.
    if advice.get("warm_start") and (goes_on or given.get("steps") in (0, 1)):
        advice["warm_start"] = "auto"
    if not kind.model_construct(**advice | given).begins_by_imitating:
        for name in tuned.keys() & _NEED_IMITATION:
            del advice[name]
    for optimizer, rate in _RATE_OF_OPTIMIZER.items():
        if optimizer in given and advice.get(optimizer, "adamw") != given[optimizer]:
            advice.pop(rate, None)
    return advice


def _recommended(env: Environment) -> Mapping[str, Any]:
    if unread := [table for table in _NO_LONGER_READ if table in env.recommended]:
        log.warning(
            "%s recommends %s, which is not read. Its author should move one model's settings to recipes/NAME.toml, "
            "and the task's to its defaults.",
            env.name,
            " and ".join(f"`{table}`" for table in unread),
        )
    return {name: value for name, value in env.advice.items() if name not in unread}
