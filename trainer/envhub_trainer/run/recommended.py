"""Which of an environment's recommended settings hold for a run."""

import logging
from typing import Any

from envhub.hub.loading import Environment
from envhub_trainer.config import IMITATION_SETTINGS, RunConfig, TrainConfig, layered

log = logging.getLogger(__name__)


def recommended(asked: RunConfig, env: Environment | None, has_origin: bool) -> dict[str, Any]:
    """The table `sft` is for that command and for a warm start alike, and `constrained` for RL within a grammar."""
    if env is None:
        return {}
    advice = {key: value for key, value in env.recommended.items() if key != "env"}
    for_sft, constrained = advice.pop("sft", {}), advice.pop("constrained", {})
    if not isinstance(asked, TrainConfig):
        shared = {key: value for key, value in advice.items() if key in RunConfig.model_fields}
        return layered(
            shared, {short: advice[name] for name, short in IMITATION_SETTINGS.items() if name in advice}, for_sft
        )

    def chosen(name: str) -> Any:
        return getattr(asked, name) if name in asked.model_fields_set else advice.get(name)

    if advice.get("constrain") and "constrain" not in asked.model_fields_set and (asked.vllm_url or asked.server):
        del advice["constrain"]
        log.warning("%s recommends a grammar. If your server is ready for one, give -o constrain=true.", env.name)
    if chosen("constrain"):
        advice |= constrained
    # The run that it starts from may have been the warm start, and one step has no room for that and for RL.
    if (has_origin or asked.steps == 1) and advice.get("warm_start"):
        advice["warm_start"] = "auto"
    if for_sft.get("compact") and chosen("warm_start") is True and not asked.server:
        advice["compact"] = True  # Without imitation, nothing would show the model its tools.
    return {name: for_sft[short] for name, short in IMITATION_SETTINGS.items() if short in for_sft} | advice
