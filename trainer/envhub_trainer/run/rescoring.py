"""Scoring a resumed run again after its environment's code has changed, so that before and after still compare."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from envhub.evaluation.fingerprint import source_hash
from envhub.hub.loading import Environment
from envhub_trainer.mixture import Mixture

if TYPE_CHECKING:
    from envhub_trainer.run.run import Run


def code_stamp(env: Environment | None) -> str | None:
    """Hash the code that an evaluation's fingerprint covers."""
    if env is None:
        return None
    if isinstance(env, Mixture):
        return "+".join(str(code_stamp(part)) for part in env.parts.values())
    with closing(env.make()) as sample:
        return source_hash(sample, env.reference)


def code_facts(earlier: Mapping[str, Any], stamp: str | None) -> dict[str, Any]:
    """Return what a run stores about its code. The stamp is that of the code which gave its held-out scores."""
    return {"code_stamp": earlier.get("code_stamp", stamp), "outdated_scores": earlier.get("outdated_scores")}


def rescore(run: "Run[Any]") -> dict[str, Any]:
    """Replace the run's held-out scores with new ones of its start, its warm start, its best step and its latest.

    No other step's weights are sure to be kept, so the other scores are only set aside. Returns the facts to store.
    """
    run.warn(
        f"The code of {run.settings.subject} has changed since this run was last scored. Its start is scored again, "
        "so before and after compare. The training rewards of its earlier steps are those of the old code."
    )
    old, scored = run.log.held_out(), {}
    for step in sorted({0, run.warm_start_step or 0, run.best_step or 0, run.position.step}):
        if step == run.position.step or run.backend.keeps(step):
            with run.backend.at_checkpoint(step, run.position.step) as backend:
                scored[step] = run.score(backend, step)
    run.log.replace_held_out(scored)
    outdated = [{"step": step, **asdict(summary)} for step, summary in old.items()]
    return {"outdated_scores": [*(run.settings.earlier.get("outdated_scores") or ()), *outdated]}
