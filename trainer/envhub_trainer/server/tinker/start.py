"""Starting Tinker's API. Nothing here needs the `tinker` extra until it is known to be there."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter

from envhub.errors import missing_extra
from envhub_trainer.backends.local import LocalBackend
from envhub_trainer.server.config import Refusal, ServeConfig
from envhub_trainer.server.models import Models
from envhub_trainer.server.shared_model import SharedModel


@contextmanager
def tinker_api(
    config: ServeConfig,
    state: Path,
    backend: LocalBackend,
    shared_model: SharedModel,
    models: Models,
    on_sampled: Callable[[int], None],
) -> Iterator[APIRouter]:
    """Yield the routes under /api/v1, and run the threads behind them."""
    router = APIRouter()
    if not find_spec("tinker"):
        router.add_api_route("/{route:path}", _needs_the_extra, methods=["GET", "POST"], include_in_schema=False)
        yield router
        return

    from envhub_trainer.server.tinker import routes
    from envhub_trainer.server.tinker.calls import Calls
    from envhub_trainer.server.tinker.checkpoint_routes import checkpoints
    from envhub_trainer.server.tinker.database import TinkerDatabase
    from envhub_trainer.server.tinker.runs import Runs
    from envhub_trainer.server.tinker.sampling import Sampling
    from envhub_trainer.server.tinker.snapshots import Snapshots
    from envhub_trainer.server.tinker.wire import ModelLimits
    from envhub_trainer.server.tinker.worker import Worker

    network, longest = backend.learner.network, backend.sampler.max_context
    limits = ModelLimits(network.config.vocab_size, min(config.max_context or longest, longest))
    (folder := state / "tinker").mkdir(exist_ok=True)
    with TinkerDatabase(folder / "tinker.sqlite") as database:
        runs = Runs(database, folder / "runs", backend.model, network.base, config.retention_hours)
        snapshots = Snapshots(database, folder / "snapshots", config.retention_hours)
        calls = Calls(database, config.max_queued_jobs)
        with (
            closing(Sampling(config, limits, backend.renderer, shared_model, on_sampled)) as sampling,
            closing(Worker(runs, snapshots, calls, shared_model, limits)),
        ):
            router.include_router(routes.sessions(runs, snapshots, limits))
            router.include_router(routes.training(runs, snapshots, calls))
            router.include_router(routes.samplers(runs, snapshots, sampling, models.blank))
            router.include_router(routes.results(runs, calls, sampling))
            router.include_router(checkpoints(runs, snapshots, models.archive))
            yield router


def _needs_the_extra() -> None:
    raise Refusal(400, str(missing_extra("This server", "tinker")))  # The client would retry a 501 for minutes.
