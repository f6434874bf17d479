"""Telling a wrong or stale adapter from rounding.

A server can load an adapter and still serve something else. So the server and the learner both score one fixed
text, first with no adapter, which measures their rounding, and then with each new one.
"""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from envhub.errors import EnvhubError
from envhub_trainer.sampling.sampler import FLOAT32_GAP, HALF_PRECISION_GAP

_FLOAT32_NOISE = 1e-3
_MOST_NOISE, _MOST_4BIT_NOISE = 0.2, 1.0
_NOISE_MARGIN = 4


class WrongWeights(EnvhubError):
    """The sampler and the learner are not running the same model."""


class Agreement:
    def __init__(self, served: Sequence[float], learned: Sequence[float], quantized: bool = False) -> None:
        self.noise = _distance(served, learned)
        if not self.noise <= (_MOST_4BIT_NOISE if quantized else _MOST_NOISE):
            raise WrongWeights(
                f"The server's base model is not the learner's: their log-probabilities differ by {self.noise:.2f} on "
                "average. Serve the model that --model names, unquantized."
            )
        self._base = ("the base model", served, learned)
        self._earlier: deque[tuple[str, Sequence[float], Sequence[float]]] = deque(maxlen=32)

    @property
    def gap_limit(self) -> float:
        return FLOAT32_GAP if self.noise < _FLOAT32_NOISE else max(HALF_PRECISION_GAP, _NOISE_MARGIN * self.noise)

    def check(self, version: int, served: Sequence[float], learned: Sequence[float]) -> None:
        # One update can be smaller than 16-bit rounding. But old weights repeat their old answer almost exactly.
        for name, served_then, learned_then in (self._base, *self._earlier):
            moved = _distance(learned, learned_then)
            if moved > _FLOAT32_NOISE and _distance(served, served_then) < moved / 1000:
                raise WrongWeights(
                    f"The server loaded the adapter of step {version}, but still answers as {name} did. Check that it "
                    "reads the same folder as the trainer, and that it supports LoRA on this architecture."
                )
        gap, allowed = _distance(served, learned), _FLOAT32_NOISE + _NOISE_MARGIN * self.noise
        if not gap <= allowed:
            raise WrongWeights(
                f"The server is not running the adapter of step {version}: its log-probabilities differ from the "
                f"learner's by {gap:.3g} on average, and rounding explains {allowed:.3g}. Check that it reads the same "
                "folder as the trainer, and that nothing else loads adapters into it."
            )
        self._earlier.append((f"the adapter of step {version}", served, learned))


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return float(np.abs(np.subtract(first, second)).mean())


def require_small_gap(metrics: Mapping[str, float], limit: float) -> None:
    """Before a step is applied."""
    if not (gap := metrics.get("mean_logprob_gap", 0.0)) <= limit:
        raise WrongWeights(
            f"The sampler's log-probabilities differ from the learner's by {gap:.3g} on average, and rounding "
            f"explains {limit:g}, so this step was not applied. The sampler has the wrong weights, or, if "
            "temperature is not 1, vLLM lacks --logprobs-mode processed_logprobs."
        )
