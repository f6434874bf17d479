"""The processes that share a learner's work.

The first leads: it runs the whole program, and holds the optimizer. For each gradient it sends the others the batch and
the LoRA's weights. Each takes some of the chunks, and their gradients are summed. So the update is that of one process,
and checkpoints and resuming need nothing from the others.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from envhub_trainer.learning.batch import Chunk

_WAIT_FOR_ROLLOUTS = timedelta(days=7)


class Team:
    """A process on its own."""

    rank, size = 0, 1

    def order(self, *words: Any) -> None:
        """Have the other processes do what the leader is about to."""

    def spread(self, tensors: Iterable[Tensor]) -> None:
        """Give all processes the leader's values."""

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Give all processes the sum of their values."""

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def share(self, chunks: Sequence[Chunk], lockstep: bool) -> list[tuple[Chunk, bool]]:
        """The chunks for this process, and whether each counts. In `lockstep`, all run the same number of passes."""
        hands: list[list[Chunk]] = [[] for _ in range(self.size)]
        loads = [0] * self.size
        for chunk in chunks if self.size == 1 else sorted(chunks, key=lambda chunk: -chunk.size):
            lightest = loads.index(min(loads))
            hands[lightest].append(chunk)
            loads[lightest] += chunk.size
        idle = max(map(len, hands)) - len(hands[self.rank]) if lockstep else 0
        return [(chunk, True) for chunk in hands[self.rank]] + [(min(chunks, key=lambda one: one.size), False)] * idle


class Processes(Team):
    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        # Orders go by gloo, because NCCL would keep an idle GPU spinning, and then time out.
        self._orders = distributed.new_group(backend="gloo", timeout=_WAIT_FOR_ROLLOUTS)

    def order(self, *words: Any) -> None:
        if self.rank == 0:
            distributed.broadcast_object_list([words], 0, self._orders)

    def next_order(self) -> tuple[Any, ...]:
        received: list[Any] = [None]
        distributed.broadcast_object_list(received, 0, self._orders)
        return tuple(received[0])

    def spread(self, tensors: Iterable[Tensor]) -> None:
        with _as_one(tensors, write_back=self.rank > 0) as flat:
            distributed.broadcast(flat, 0)

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        with _as_one(tensors) as flat:
            distributed.all_reduce(flat)

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self._orders)
        return values


@contextmanager
def joined() -> Iterator[Processes]:
    """The processes that torchrun or accelerate started."""
    if ours := not distributed.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    yield Processes()
    if ours:
        distributed.destroy_process_group()


@contextmanager
def _as_one(tensors: Iterable[Tensor], write_back: bool = True) -> Iterator[Tensor]:
    """Through `detach`, not `data`, so that fused layers see that the tensors have changed."""
    parts = [tensor.detach() for tensor in tensors]
    flat = torch.cat([part.flatten() for part in parts])
    yield flat
    if write_back:
        for part, values in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(values.view_as(part))
