"""What `train` would do, with no weights loaded and nothing started."""

from dataclasses import asdict
from typing import Any

from envhub.store.database import Store
from envhub_trainer.runs.config import TrainConfig
from envhub_trainer.runs.extras import require_training
from envhub_trainer.runs.mixture import Sources
from envhub_trainer.runs.opening import ConfigSource, given_settings, resolve
from envhub_trainer.runs.servers import given_servers


def dry_run(env: Sources, config: ConfigSource, settings: dict[str, Any]) -> dict[str, Any]:
    with Store() as store:
        run = resolve(TrainConfig, env, given_settings(TrainConfig, config, settings), store)
    assert run.env
    resolved = run.config.model_dump(mode="json") | {"env": run.env.settings}
    found = {"plan": None, "memory": None} if run.config.server else preview(run.config)
    decided = {key: value for key, value in (found["plan"] or {}).items() if key in resolved and key != "vllm_command"}
    return {"environment": run.env.name, "config": resolved | decided, **found}


def preview(config: TrainConfig) -> dict[str, Any]:
    """The `plan`, and the learner's `memory` in bytes, by part."""
    require_training()
    with given_servers(config) as given:
        served = given[0].client.base_source if given else None

    from envhub_trainer.model.loading import skeleton
    from envhub_trainer.model.memory import Shape
    from envhub_trainer.runs.planning import estimate, make_plan

    plan = make_plan(config, served)
    return {"plan": asdict(plan), "memory": estimate(plan, config, Shape.of(skeleton(plan.model)))}
