"""One base model, which wears each user's adapter in turn, to sample or to learn."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from envhub.sdk.trajectory import Tokens
from envhub_trainer.learning.learner import Learner
from envhub_trainer.runs.checkpoints import Checkpoints
from envhub_trainer.runs.position import ADAPTER_FILES, Position
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.replica import Lora
from envhub_trainer.sampling.sampler import Request
from envhub_trainer.sampling.turns import Turnstile
from envhub_trainer.sampling.vllm import VllmSampler
from envhub_trainer.server.models import Adapter

_KEPT_ON_VLLM = 8


class Engine:
    def __init__(self, learner: Learner, sampler: LocalSampler | VllmSampler) -> None:
        self._learner, self.sampler = learner, sampler
        self._turns, self._changing = Turnstile(), threading.Lock()
        self._worn: Adapter | None = None
        self._on_vllm: dict[Adapter, Lora] = {}
        self._in_use: Counter[Adapter] = Counter()
        self._counting = threading.Lock()

    def sample(self, adapter: Adapter, request: Request) -> Tokens:
        if isinstance(self.sampler, VllmSampler):
            with self._served(self.sampler, adapter) as lora:
                return self.sampler.sample_from(lora, replace(request, lane=hash(request.prompt)))
        with self._turns.turn(adapter):
            with self._changing:
                if self._wear(adapter):
                    self.sampler.publish(adapter.step, adapter.folder)
            return self.sampler.sample(request)

    @contextmanager
    def learning(self, adapter: Adapter) -> Iterator[Learner]:
        """The learner with that checkpoint's weights and optimizer. If the block ends well, the next step is saved."""
        with self._turns.turn(object()), self.sampler.learners_turn():
            self._worn = None
            checkpoints = Checkpoints(adapter.home, keep=1)
            checkpoints.restore(Position(adapter.step), self._learner)
            yield self._learner
            checkpoints.save(Position(adapter.step + 1), self._learner)

    def _wear(self, adapter: Adapter) -> bool:
        if self._worn == adapter:
            return False
        self._worn = None
        set_peft_model_state_dict(self._learner.network.model, load_file(adapter.folder / ADAPTER_FILES[1]))
        self._worn = adapter
        return True

    @contextmanager
    def _served(self, sampler: VllmSampler, adapter: Adapter) -> Iterator[Lora]:
        """Only an adapter's first use waits for a turn, in which it is checked against the learner."""
        with self._counting:
            self._in_use[adapter] += 1
        try:
            if (lora := self._on_vllm.get(adapter)) is None:
                with self._turns.turn(adapter), self._changing:
                    if (lora := self._on_vllm.get(adapter)) is None:
                        self._wear(adapter)
                        lora = self._on_vllm[adapter] = sampler.load(adapter.step, adapter.folder)
                        self._unload_idle(sampler)
            yield lora
        finally:
            with self._counting:
                self._in_use -= Counter([adapter])

    def _unload_idle(self, sampler: VllmSampler) -> None:
        with self._counting:
            idle = [self._on_vllm.pop(one) for one in list(self._on_vllm)[:-_KEPT_ON_VLLM] if not self._in_use[one]]
        for lora in idle:
            sampler.unload(lora)


@dataclass(frozen=True)
class Wearing:
    """One adapter, as a sampler."""

    engine: Engine
    adapter: Adapter

    @property
    def max_context(self) -> int:
        return self.engine.sampler.max_context

    def sample(self, request: Request) -> Tokens:
        return self.engine.sample(self.adapter, request)
