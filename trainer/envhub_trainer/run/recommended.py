"""Which of an environment's recommended settings hold for a run."""

import logging
from collections.abc import Mapping
from typing import Any

from envhub.hub.loading import Environment
from envhub_trainer.config import IMITATION_SETTINGS, RunConfig, TrainConfig, layered
from envhub_trainer.mixture import is_made_by_a_function

_TABLES = ("env", "sft", "constrained", "warm_started")

log = logging.getLogger(__name__)


def recommended(asked: RunConfig, env: Environment | None, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """`inherited` has the settings of the run that this one starts from, if there is one."""
    if env is None:
        return {}
    advice = {key: value for key, value in env.recommended.items() if key not in _TABLES}
    for_sft = env.recommended.get("sft", {})
    if not isinstance(asked, TrainConfig):
        shared = {key: value for key, value in advice.items() if key in RunConfig.model_fields}
        return layered(
            shared, {short: advice[name] for name, short in IMITATION_SETTINGS.items() if name in advice}, for_sft
        )
    if "constrained" in env.recommended and _takes_a_grammar(asked, env, inherited):
        advice |= {"constrain": True, **env.recommended["constrained"]}
    # The run that it starts from may have been the warm start, and one step has no room for that and for RL.
    if (inherited or asked.steps <= 1) and advice.get("warm_start"):
        advice["warm_start"] = "auto"
    warm_start = asked.warm_start if "warm_start" in asked.model_fields_set else advice.get("warm_start")
    if warm_start is True and not (asked.server or asked.teacher):
        advice |= env.recommended.get("warm_started", {})
    return {name: for_sft[short] for name, short in IMITATION_SETTINGS.items() if short in for_sft} | advice


def _takes_a_grammar(asked: TrainConfig, env: Environment, inherited: Mapping[str, Any]) -> bool:
    """Decide for an environment that prefers a grammar, and can do without."""
    if "constrain" in asked.model_fields_set:
        return asked.constrain
    if inherited:
        return bool(inherited.get("constrain"))
    if asked.vllm_url or asked.server:
        doubt = "your server may not be ready for one"
    elif "max_tokens" in asked.model_fields_set and asked.max_tokens > env.recommended.get("max_tokens", 0):
        doubt = "max_tokens asks for longer replies"
    elif is_made_by_a_function(env):
        doubt = "the function that makes it may want other replies"
    else:
        return True
    log.warning("%s trains without the grammar that it prefers: %s. -o constrain=true turns it on.", env.name, doubt)
    return False
