"""A run under way: its records, checkpoints, progress and held-out scores, for every kind of training."""

import logging
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, cast

from envhub.errors import EnvhubError, InputError, missing_extra
from envhub.rollout.pool import EpisodePool, PlayEpisode
from envhub.rollout.runner import play
from envhub.rollout.summary import Summary
from envhub.sdk.messages import Observation
from envhub.sdk.trajectory import Trajectory
from envhub.store.database import Store
from envhub.store.episodes import EpisodeRecord, read_episodes
from envhub.store.failures import record_failure
from envhub.store.runs import RunLog, claim_run, holds_a_run, list_runs, run_folder
from envhub.terminal import counted, labelled
from envhub_trainer.backends.backend import Backend
from envhub_trainer.backends.checkpoints import Checkpoints, Position
from envhub_trainer.backends.vllm_servers import given_servers
from envhub_trainer.config import ModelConfig, SamplingConfig, TrainConfig, stored_form
from envhub_trainer.hardware.cpu import prefer_huge_pages
from envhub_trainer.hardware.launch import require_training
from envhub_trainer.mixture import Sources, held_out_plan, references, summary_of
from envhub_trainer.run.compact import fixed_prompt_of
from envhub_trainer.run.progress import Progress
from envhub_trainer.run.rescoring import code_facts, code_stamp, rescore
from envhub_trainer.run.result import RunResult
from envhub_trainer.run.settings import Config, RunSettings, flags_to_repeat, resolve_settings, setting_pairs
from envhub_trainer.run.signals import terminable, uninterrupted
from envhub_trainer.run.trackers import Trackers

if TYPE_CHECKING:
    from envhub_trainer.backends.local import LocalBackend
    from envhub_trainer.learning.distributed import ProcessGroup


log = logging.getLogger(__name__)


class Run(Generic[Config]):
    """`open_run` makes one without loading torch, and `start` then gives it a backend."""

    backend: Backend
    pool: EpisodePool
    """Only with an environment."""

    def __init__(self, settings: RunSettings[Config], store: Store, progress: Progress, trackers: Trackers) -> None:
        self.settings, self.config, self.env = settings, settings.config, settings.env
        self.name = str(settings.config.run)
        self.store, self.log, self.progress, self._trackers = store, RunLog(store, self.name), progress, trackers
        self._checkpoints = Checkpoints(run_folder(self.name), self.config.keep_checkpoints, background=True)
        self.position, self.steps = Position(), 0
        self.history: list[dict[str, Any]] = []
        """The metrics of each step so far."""
        self.rl_history: list[dict[str, Any]] = []
        """Those of the steps since the warm start, or all if there was none."""
        self.best_step: int | None = None
        self.warm_start_step: int | None = None
        self.warnings: list[str] = []
        self._stored: dict[str, Any] = {}
        self._code = code_stamp(self.env)
        self._code_changed = settings.earlier.get("code_stamp", self._code) != self._code
        self._step_began, self._told_of_errors = 0.0, False

    @property
    def local_backend(self) -> "LocalBackend":
        """The backend, in a run that is not on a server."""
        return cast("LocalBackend", self.backend)

    @property
    def context(self) -> int:
        """The most tokens in a conversation, in a run that is not on a server."""
        most = self.local_backend.sampler.max_context
        return min(self.config.max_context or most, most)

    @contextmanager
    def start(
        self,
        facts: Mapping[str, Any] | None = None,
        processes: "ProcessGroup | None" = None,
        requests: Sequence[Observation] = (),
    ) -> Iterator[Backend]:
        """Load the model, record the run with `facts`, and leave it resumable however it ends.

        `requests` are those that it will learn from, if they do not come from its environment.
        """
        config, settings = self.config, self.settings
        origin = settings.origin.name if settings.origin else settings.earlier.get("origin")
        on_server = isinstance(config, TrainConfig) and config.server
        with self._connect() if on_server else self._load(origin is None, processes, requests) as self.backend:
            about = {"origin": origin, "references": references(self.env), **self.backend.facts, **(facts or {})}
            about |= code_facts(settings.earlier, self._code)
            self._checkpoints.run_folder.mkdir(parents=True, exist_ok=True)
            self._store_settings(stored_form(config, self.env, self.backend.model) | about)
            try:
                for step, metrics in self.log.steps().items():
                    self._remember(step, metrics)
                self.best_step = self.log.best_step()
                self._trackers.start(self._stored)
                if self._code_changed:
                    self._store_settings(rescore(self) | {"code_stamp": self._code})
                    self.best_step = self.log.best_step()
                self.backend.publish(self.position.step, self.best_step)
                yield self.backend
                self._checkpoints.wait()
            except BaseException as error:
                with suppress(EnvhubError):
                    self._checkpoints.wait()
                with suppress(EnvhubError):  # On a full disk, this must not hide the cause.
                    record_failure(self.store, self.name, error)
                    self.log.end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
                error.add_note(f"Step {self.position.step} is saved. Continue with: {self._resume_command()}")
                raise
            self.log.end("finished")

    def warn(self, text: str) -> None:
        """Tell the user now, and again in the result."""
        self.warnings.append(text)
        log.warning("%s", text)

    def announce(self, steps: int, each_step: str) -> None:
        """Fix the number of steps, and tell the user."""
        self.steps = steps
        self._store_settings({"steps": steps})
        start = f"step {self.position.step}" if self.config.resume else self._stored["origin"]
        self.progress.say(
            f"Run {self.name}: {counted(steps, 'step')} of {each_step}{f', from {start}' if start else ''}"
        )
        if advised := self.settings.advised:
            flags = shlex.join(word for pair in setting_pairs(advised) for word in ("--set", pair))
            self.progress.say(f"It trains with {flags}, as {self.settings.subject} recommends. Give `eval` the same.")

    def remaining_steps(self) -> Iterator[int]:
        for step in range(self.position.step + 1, self.steps + 1):
            self.progress.begin_step(step, self.steps)
            self._step_began = time.perf_counter()
            yield step

    def step_seconds(self) -> float:
        return time.perf_counter() - self._step_began

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Show that the learner works, and have SIGTERM wait for the end of the block."""
        with uninterrupted(), self.progress.activity("learning"):
            yield

    def commit(self, position: Position, metrics: dict[str, Any], episodes: Iterable[EpisodeRecord] = ()) -> None:
        """Record a step and save it. The checkpoint commits it: resuming drops any record that is ahead of that."""
        metrics = metrics | {"seconds": self.step_seconds()}
        self.log.add_step(position.step, metrics, episodes)
        self.backend.save(position)
        self.position = position
        self._remember(position.step, metrics)
        self.progress.end_step(position.step, self.steps, metrics)
        self._trackers.log(position.step, "train", metrics)

    def evaluate_if_due(self) -> None:
        """Score the model on the held-out tasks at the start, the warm start, the end, and every `eval_every`."""
        config, step = self.config, self.position.step
        due = step in (0, self.warm_start_step, self.steps) or (config.eval_every and step % config.eval_every == 0)
        if not due or self.env is None or step in self.log.held_out():
            return
        summary, trajectories = self.score(self.backend, step)
        self.log.add_held_out(step, summary, trajectories)
        self.best_step = self.log.best_step()
        if self.best_step == step:
            self.backend.fetch(self.position)
        self._trackers.log(step, config.split, asdict(summary))

    def score(self, backend: Backend, step: int) -> tuple[Summary, list[Trajectory]]:
        """Play the held-out tasks with a backend's policy, which is that of `step`."""
        assert self.env
        config = self.config
        episodes = held_out_plan(self.env, config.split, config.eval_tasks)
        policy = partial(backend.policy, config.eval_temperature, config.max_tokens)
        with (
            self.progress.activity(f"evaluating on {config.split}", len(episodes)) as advance,
            backend.counting_episodes() as count_episodes,
        ):

            def on_episode(_: Trajectory) -> None:
                count_episodes(-1)
                advance()

            count_episodes(len(episodes))
            trajectories = self.pool.run([(policy(lane), episode) for lane, episode in enumerate(episodes)], on_episode)
        self.require_usable(trajectories)
        summary = summary_of(self.env, trajectories)
        self.progress.held_out(step, labelled(config.split, self.env.labels), summary)
        return summary, trajectories

    def held_out_score(self, step: int) -> Summary:
        """Return a step's score. Format 1 of the store kept no interval, so that may come from the episodes."""
        assert self.env
        summary = self.log.held_out()[step]
        played = [] if summary.ci95 else read_episodes(self.store, self.name, "held-out", step)
        return summary_of(self.env, [record.trajectory for record in played]) if played else summary

    def require_usable(self, trajectories: Sequence[Trajectory]) -> None:
        """Stop if none of these episodes can be used, and warn once if some failed."""
        errors = [trajectory.error for trajectory in trajectories if trajectory.error]
        if len(errors) == len(trajectories):
            which = "The only episode" if len(errors) == 1 else f"All {len(errors)} episodes"
            raise EnvhubError(f"{which} failed. --debug shows where. The first: {errors[0]}")
        if not any(trajectory.calls for trajectory in trajectories):
            raise EnvhubError(
                "No episode's first prompt fits in the context. Shorten the prompt, raise max_context, or use a model "
                "or a server with a longer context."
            )
        if errors and not self._told_of_errors:
            self._told_of_errors = True
            log.warning("Episodes that fail are counted, and kept out of training and scores. The first: %s", errors[0])

    def finish(self) -> RunResult:
        """Write the adapter."""
        self.backend.fetch(self.position)
        return RunResult(
            run=self.name,
            env=self.settings.subject,
            labels=self.env.labels if self.env else (),
            model=self.backend.model,
            steps=self.position.step,
            adapter=self._checkpoints.export(self.position.step),
            lora_rank=self._stored["lora_rank"],
            split=self.config.split,
            tokens={kind: sum(step.get(f"{kind}_tokens", 0) for step in self.history) for kind in ("flat", "tree")},
        )

    def _remember(self, step: int, metrics: dict[str, Any]) -> None:
        self.history.append(metrics)
        self.rl_history.append(metrics)
        if "warm_start" in metrics:
            self.warm_start_step = step
            self._checkpoints.spared.add(step)
            self.rl_history.clear()

    @contextmanager
    def _load(
        self, from_base: bool, processes: "ProcessGroup | None", requests: Sequence[Observation]
    ) -> Iterator[Backend]:
        config, checkpoints = self.config, self._checkpoints
        with given_servers(config if isinstance(config, SamplingConfig) else SamplingConfig()) as servers:
            from envhub_trainer.backends.local import load_backend
            from envhub_trainer.backends.planning import make_plan

            self._begin_at(checkpoints.latest() if config.resume else Position())
            if self.settings.origin:
                checkpoints.keep_origin(self.settings.origin.folder)
            plan = make_plan(
                config,
                servers[0].client.base_source if servers else None,
                self.settings.earlier.get("trained_in"),
                self.env.max_turns if self.env else None,
            )
            saved = (
                checkpoints.folder(self.position.step) if config.resume else None if from_base else checkpoints.origin
            )
            checkpoints.fixed_prompt = fixed_prompt_of(self, saved, requests)
            with load_backend(
                config, plan, servers, checkpoints, self.progress.say, from_base, processes, saved
            ) as backend:
                backend.renderer = backend.renderer.compacted(checkpoints.fixed_prompt)
                if not config.resume or (self._code_changed and not backend.keeps(0)):
                    backend.save(Position())
                if config.resume:
                    checkpoints.restore(self.position.step, backend.learner.load)
                yield backend

    def _connect(self) -> AbstractContextManager[Backend]:
        from envhub_trainer.backends.remote import connect_backend

        assert isinstance(self.config, TrainConfig)
        if self.config.resume and (run_folder(self.name) / "position.json").exists():
            self._begin_at(Position.read(run_folder(self.name)))
        return connect_backend(
            self.config, self.settings.earlier.get("server_model"), self._checkpoints, self.progress.say
        )

    def _begin_at(self, position: Position) -> None:
        if isinstance(self.config, TrainConfig) and position.step > self.config.steps:
            raise InputError(f"The run {self.name!r} is already at step {position.step}. Ask for more with --steps.")
        self.position = position

    def _store_settings(self, facts: Mapping[str, Any]) -> None:
        self._stored |= facts
        version = self.env.version if self.env else None
        self.log.begin(self.settings.subject, version, self.backend.model, self._stored, self.position.step)

    def _resume_command(self) -> str:
        config, names = self.config, references(self.env)
        if self.env and not names:
            return f"{config.command}(..., run={self.name!r}, resume=True)"
        urls, backend = (config.vllm_url, config.backend) if isinstance(config, TrainConfig) else ((), None)
        command = shlex.join(["envhub", config.command, *names, "--run", self.name, "--resume"])
        return command + flags_to_repeat(urls, backend, config.ray)


@contextmanager
def open_run(
    kind: type[Config], source: Sources | None, given: dict[str, Any], progress: bool
) -> Iterator[Run[Config]]:
    """Resolve a run's settings, take its lock and start its episode pool."""
    with ExitStack() as stack:
        stack.enter_context(terminable())
        store = stack.enter_context(Store())
        settings = resolve_settings(kind, source, given, store)
        config, name = settings.config, str(settings.config.run)
        stack.enter_context(claim_run(name))
        if not config.resume and name.lower() in (other.name.lower() for other in list_runs(store)):
            raise InputError(f"There is already a run named {name!r}. Add --resume to continue it, or pick a new name.")
        if not config.resume and holds_a_run(run_folder(name)):
            raise InputError(f"{run_folder(name)} holds an earlier run. Move that folder, or pick a new name.")
        if not getattr(config, "server", None):
            prefer_huge_pages()
            require_training()
        elif local := sorted((ModelConfig.model_fields.keys() - {"seed"}) & given.keys()):
            raise InputError(f"With --server, {local[0]} is the server's own setting. Give it to `envhub serve`.")
        trackers = stack.enter_context(closing(Trackers(config.track, name)))
        run = Run(settings, store, stack.enter_context(Progress(enabled=progress)), trackers)
        if run.env:
            play_episode: PlayEpisode = partial(play, run.env.make)
            if config.ray:
                try:
                    from envhub_trainer.integrations.ray.driver import on_ray
                except ModuleNotFoundError as error:
                    raise missing_extra("--ray", "ray") from error
                play_episode = stack.enter_context(on_ray(run.env, config, run.progress.say))
            run.pool = stack.enter_context(closing(EpisodePool(play_episode, config.concurrency, config.env_timeout)))
        yield run
