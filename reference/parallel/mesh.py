"""One rank's view of the mesh of replicas x shards. All communication in training goes through here.

A single rank is a mesh of one, whose collectives have nothing to do.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fractalbench.reference.layout import Layout
from fractalbench.reference.runtime.stopwatch import Stopwatch
from fractalbench.reference.runtime.watchdog import Watchdog

T = TypeVar("T")

_handles = itertools.count()
_meshes: "weakref.WeakValueDictionary[int, Mesh]" = weakref.WeakValueDictionary()


def mesh_of(handle: int) -> "Mesh":
    """Custom operators take only tensors and numbers, so they are given a mesh's handle."""
    return _meshes[handle]


class Mesh:
    def __init__(
        self,
        layout: Layout,
        rank: int,
        device: torch.device,
        watchdog: Watchdog,
        timeout: timedelta | None = None,
    ) -> None:
        """With more than one rank, the default process group must exist."""
        self.layout, self.rank, self.device, self.watchdog = layout, rank, device, watchdog
        self.stopwatch = Stopwatch(device)
        self.handle = next(_handles)
        _meshes[self.handle] = self
        self._shard_group = None
        if layout.shards_per_sample > 1:
            with watchdog.waiting():
                self._shard_group, _ = dist.new_subgroups(layout.shards_per_sample, timeout=timeout)
            # NCCL wants all ranks of a group in its first operation, which halo exchange cannot promise.
            self.sum_over_shards(torch.zeros(1, device=device))

    @property
    def speaks_for_replica(self) -> bool:
        """True on one shard of each replica, so that what all its shards know is counted once."""
        return self.rank % self.layout.shards_per_sample == 0

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        with self.watchdog.waiting(), self.stopwatch.span("communication"):
            yield

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        self.wait(self.start_sum(tensor))
        return tensor

    def start_sum(self, tensor: Tensor) -> list[dist.Work]:
        return [dist.all_reduce(tensor, async_op=True)] if self.layout.ranks > 1 else []

    def wait(self, works: Sequence[dist.Work]) -> None:
        if works:
            with self._communicating():
                for work in works:
                    work.wait()

    def max(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        if self.layout.ranks > 1:
            with self._communicating():
                dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self._shard_group is not None:
            with self._communicating():
                dist.all_reduce(tensor, group=self._shard_group)
        return tensor

    def stack_shards(self, tensor: Tensor) -> Tensor:
        """Every shard's tensor, along a new first axis."""
        stacked = tensor.new_empty((self.layout.shards_per_sample, *tensor.shape))
        with self._communicating():
            dist.all_gather(list(stacked), tensor.contiguous(), group=self._shard_group)
        return stacked

    def exchange_halos(self, outgoing: dict[int, Tensor]) -> dict[int, Tensor]:
        """Send a contiguous tensor to each of some shards, and receive one of the same shape from each."""
        incoming = {peer: torch.empty_like(tensor) for peer, tensor in outgoing.items()}
        operations = [
            dist.P2POp(operation, tensors[peer], peer, self._shard_group)
            for peer in outgoing
            for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
        ]
        with self._communicating():
            for work in dist.batch_isend_irecv(operations):
                work.wait()
        return incoming

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's Python value. Waits for the device, so it is not for use in a step."""
        values: list[Any] = [value] * self.layout.ranks
        if self.layout.ranks > 1:
            with self.watchdog.waiting():
                dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: T) -> T:
        """Rank 0's Python value."""
        values = [value]
        if self.layout.ranks > 1:
            with self.watchdog.waiting():
                dist.broadcast_object_list(values, src=0)
        return values[0]

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From rank 0, in place."""
        if self.layout.ranks > 1:
            with self.watchdog.waiting():
                dist.broadcast(tensor, src=0)
        return tensor

    def barrier(self) -> None:
        """Returns once every rank's device has finished its work."""
        self.sum(torch.zeros(1, device=self.device))
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()
