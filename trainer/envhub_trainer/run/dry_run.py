"""What `train` would do, with no weights loaded and nothing started."""

from dataclasses import asdict
from typing import Any

from envhub.store.database import Store
from envhub_trainer.backends.vllm_servers import given_servers
from envhub_trainer.config import TrainConfig
from envhub_trainer.hardware.launch import require_training
from envhub_trainer.mixture import Sources
from envhub_trainer.run.settings import ConfigSource, given_settings, resolve_settings


def dry_run(env: Sources, config: ConfigSource, settings: dict[str, Any]) -> dict[str, Any]:
    with Store() as store:
        run = resolve_settings(TrainConfig, env, given_settings(TrainConfig, config, settings), store)
    assert run.env
    resolved = run.config.model_dump(mode="json") | {"env": run.env.settings}
    found: dict[str, Any] = {"plan": None, "memory": None}
    if not run.config.server:
        found = preview(run.config, run.env.max_turns, run.earlier.get("trained_in"))
    decided = {key: value for key, value in (found["plan"] or {}).items() if key in resolved and key != "vllm_command"}
    return {"environment": run.env.name, "config": resolved | decided, **found}


def preview(config: TrainConfig, max_turns: int | None = None, began_in: str | None = None) -> dict[str, Any]:
    """Return the `plan`, and the learner's `memory` in bytes, by part."""
    require_training()
    with given_servers(config) as given:
        served = given[0].client.base_source if given else None

    from envhub_trainer.backends.planning import estimate, make_plan
    from envhub_trainer.hardware.memory import Shape
    from envhub_trainer.model.loading import skeleton

    plan = make_plan(config, served, began_in, max_turns)
    return {"plan": asdict(plan), "memory": estimate(plan, config, Shape.of(skeleton(plan.model)))}
