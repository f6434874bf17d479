"""The thread that applies training calls: one at a time, for each run in turn."""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from tinker import types

from envhub.errors import describe
from envhub_trainer.backends.checkpoints import Position
from envhub_trainer.learning.datum import NotFinite
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.guest_lora import GuestLora
from envhub_trainer.server.config import Refusal
from envhub_trainer.server.shared_model import SharedModel
from envhub_trainer.server.tinker.calls import MAX_PASSES, Call, Calls, Kind
from envhub_trainer.server.tinker.losses import Pass
from envhub_trainer.server.tinker.runs import Run, Runs, session_item
from envhub_trainer.server.tinker.snapshots import ADAM_FILE, FOR_SAMPLER, STATE, SamplingSession, Snapshots, path_of
from envhub_trainer.server.tinker.wire import LoadWeights, ModelLimits, Result, parse_forward_backward

_IN_MEMORY = 4
_SECONDS_BETWEEN_SWEEPS = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loaded:
    """A run's weights with their gradient, and its own learner, which has its Adam."""

    lora: GuestLora
    learner: Learner

    def grad_norm(self) -> torch.Tensor:
        gradients = [value.grad for value in self.lora.parameters.values() if value.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)


class Worker:
    """A call that fails changes nothing: what it touched in memory is dropped, and is rebuilt from what is stored."""

    def __init__(
        self, runs: Runs, snapshots: Snapshots, calls: Calls, shared_model: SharedModel, limits: ModelLimits
    ) -> None:
        self._runs, self._snapshots, self._calls = runs, snapshots, calls
        self._shared_model, self._limits = shared_model, limits
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._handlers: dict[Kind, Callable[[Run, Call], None]] = {
            "forward": self._pass,
            "forward_backward": self._pass,
            "optim_step": self._optim_step,
            "save_weights": self._save_weights,
            "save_weights_for_sampler": self._save_for_sampler,
            "load_weights": self._load_weights,
        }
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="envhub-tinker", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._calls.arrived.set()
        self._thread.join()

    def _work(self) -> None:
        last_turn: dict[str, float] = {}
        swept = -math.inf
        while not self._stopping.is_set():
            try:
                self._calls.arrived.clear()
                if time.monotonic() - swept >= _SECONDS_BETWEEN_SWEEPS:
                    self._snapshots.sweep()
                    for key in self._runs.sweep():
                        self._loaded.pop(key, None)
                        last_turn.pop(key, None)
                    swept = time.monotonic()
                if ready := self._calls.next_calls():
                    key, seq = min(ready, key=lambda call: last_turn.get(call[0], -math.inf))
                    last_turn[key] = time.monotonic()
                    self._attempt(self._calls.begin(key, seq))
                else:
                    self._calls.arrived.wait(1)
            except Exception as error:  # Such as a full disk, which may pass.
                log.error("Tinker's training is held up. %s", describe(error))
                self._stopping.wait(5)

    def _attempt(self, call: Call) -> None:
        run = self._runs.by_key(call.run)
        try:
            self._handlers[call.kind](run, call)
        except Exception as error:
            self._calls.end(call, Result.failure(error))
        if self._runs.by_key(run.key).step > run.step:
            self._runs.checkpoints(run).prune()

    def _pass(self, run: Run, call: Call) -> None:
        adds = call.kind == "forward_backward"
        if adds and len(self._calls.in_gradient(run)) >= MAX_PASSES:
            raise Refusal(400, f"A step takes up to {MAX_PASSES:,} calls of forward_backward. Call optim_step.")
        work = Pass(parse_forward_backward(call.request), self._limits)
        with self._computing(run) as loaded:
            result = work.run(loaded.learner)
            if not loaded.grad_norm().isfinite():
                raise NotFinite
            self._calls.end(call, result, in_gradient=adds)

    def _optim_step(self, run: Run, call: Call) -> None:
        adam = _checked(types.OptimStepRequest.model_validate_json(call.request).optim_params)
        if not self._calls.in_gradient(run):
            return self._calls.end(call, Result.of(types.OptimStepResponse(metrics={})))
        with self._computing(run) as loaded:
            norm = _apply_gradient(loaded, adam)

            def write(folder: Path) -> None:
                loaded.lora.save(folder, run.base_model)
                with (folder / ADAM_FILE).open("wb") as file:  # Given a path, torch hides why a write failed.
                    torch.save(loaded.learner.adamw.state_dict(), file)

            self._runs.checkpoints(run).save(Position(run.step + 1), write)
            return self._calls.end_with_new_weights(
                call, Result.of(types.OptimStepResponse(metrics={"grad_norm": norm}))
            )

    def _save_weights(self, run: Run, call: Call) -> None:
        request = types.SaveWeightsRequest.model_validate_json(call.request)
        name = self._snapshots.new_name(run, STATE, request.path, request.overwrite)
        snapshot = self._snapshots.write(run, self._latest(run), name, request.ttl_seconds, request.user_metadata)
        with self._calls.ending(call, Result.of(types.SaveWeightsResponse(path=path_of(run, name)))) as connection:
            self._snapshots.record(connection, snapshot)

    def _save_for_sampler(self, run: Run, call: Call) -> None:
        request = types.SaveWeightsForSamplerRequest.model_validate_json(call.request)
        name = path = sampler_id = None
        if request.sampling_session_seq_id is not None:
            sampler_id = session_item(run.session, "sample", request.sampling_session_seq_id)
        if request.path is not None or sampler_id is None:
            path = path_of(run, name := self._snapshots.new_name(run, FOR_SAMPLER, request.path, overwrite=True))
        snapshot = self._snapshots.write(run, self._latest(run), name, request.ttl_seconds, request.user_metadata)
        saved = types.SaveWeightsForSamplerResponseInternal(path=path, sampling_session_id=sampler_id)
        with self._calls.ending(call, Result.of(saved)) as connection:
            self._snapshots.record(connection, snapshot)
            if sampler_id:
                follows = run.key if request.kind == "inflight" else None
                sampler = SamplingSession(run.owner, run.session, sampler_id, snapshot.key, path, follows)
                self._snapshots.record_sampler(connection, sampler)

    def _load_weights(self, run: Run, call: Call) -> None:
        request = LoadWeights.model_validate_json(call.request)
        snapshot = self._snapshots.find(run.owner, request.path)
        ours, theirs = (own.lora_config.model_dump(exclude={"seed"}) for own in (run, self._runs.by_key(snapshot.run)))
        if ours != theirs:
            raise Refusal(400, f"That checkpoint's LoRA is {theirs}, and this model's is {ours}.", "path")
        self._loaded.pop(run.key, None)
        self._runs.checkpoints(run).save(
            Position(run.step + 1), lambda into: self._snapshots.restore(snapshot, request.optimizer, into)
        )
        self._calls.end_with_new_weights(call, Result.of(types.LoadWeightsResponse(path=request.path, model_id=run.id)))

    def _latest(self, run: Run) -> Path:
        Position.read(folder := self._runs.checkpoints(run).folder(run.step))
        return folder

    @contextmanager
    def _computing(self, run: Run) -> Iterator[_Loaded]:
        """Yield a run whose LoRA the network now has. It stays in memory only if the block ends well."""
        with self._shared_model.lent() as backend:
            if (loaded := self._loaded.pop(run.key, None)) is None:
                while len(self._loaded) >= _IN_MEMORY:
                    self._loaded.popitem(last=False)
                loaded = self._rebuild(run, backend.learner)
            backend.learner.network.use_lora(loaded.lora)
            yield loaded
            self._loaded[run.key] = loaded

    def _rebuild(self, run: Run, like: Learner) -> _Loaded:
        """Load a run's latest checkpoint, and run again the passes that have added to its gradient since."""
        folder = self._latest(run)
        like.network.use_lora(lora := GuestLora.read(folder, like.network.device))
        learner = Learner(like.network, like.token_budget)
        if (folder / ADAM_FILE).exists():
            learner.adamw.load_state_dict(torch.load(folder / ADAM_FILE, "cpu", weights_only=True))
        for seq in self._calls.in_gradient(run):
            Pass(parse_forward_backward(self._calls.request(run, seq)), self._limits).run(learner)
        return _Loaded(lora, learner)


def _checked(adam: object) -> types.AdamParams:
    if not isinstance(adam, types.AdamParams):
        raise Refusal(400, "This server's only optimizer is Adam. Give AdamParams.")
    sizes = adam.learning_rate, adam.weight_decay, adam.eps, adam.grad_clip_norm
    if not (all(0 <= size < math.inf for size in sizes) and adam.eps and 0 <= adam.beta1 < 1 and 0 <= adam.beta2 < 1):
        raise Refusal(400, "AdamParams must be finite and not negative, with eps above 0 and the betas below 1.")
    return adam


def _apply_gradient(loaded: _Loaded, adam: types.AdamParams) -> float:
    """Take a step of Adam with these settings, and return the gradient's norm before clipping."""
    weights, optimizer, norm = list(loaded.lora.parameters.values()), loaded.learner.adamw, loaded.grad_norm()
    if adam.grad_clip_norm:
        torch.nn.utils.clip_grads_with_norm_(weights, adam.grad_clip_norm, norm)
    for group in optimizer.param_groups:
        group.update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
    optimizer.step()
    loaded.learner.zero_grad()
    if not torch.nn.utils.get_total_norm(weights).isfinite():
        raise Refusal(400, "That step would make the weights not finite. Lower learning_rate, or raise eps.")
    return norm.item()
