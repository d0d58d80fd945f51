"""One rank's view of the mesh of replicas x shards. All communication in training goes through here.

A single rank is a mesh of one, whose collectives have nothing to do.
"""

import itertools
import pickle
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fractalbench.reference.layout import Layout
from fractalbench.reference.runtime.stopwatch import Annotate, Stopwatch
from fractalbench.reference.runtime.watchdog import Watchdog

T = TypeVar("T")

_handles = itertools.count()
# All ranks pass values through the store equally often, so this gives each occasion one name.
_store_rounds = itertools.count()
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
        annotate: Annotate = nullcontext,
    ) -> None:
        """With more than one rank, the default process group must exist."""
        self.layout = layout
        self.rank = rank
        self.device = device
        self.watchdog = watchdog
        self.stopwatch = Stopwatch(device, annotate)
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
    def _communicating(self, part: str | None = None) -> Iterator[None]:
        span = self.stopwatch.span(part) if part else nullcontext()
        with self.watchdog.waiting(), self.stopwatch.span("communication"), span:
            yield

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        self.wait(self.start_sum(tensor))
        return tensor

    def start_sum(self, tensor: Tensor) -> list[dist.Work]:
        return [dist.all_reduce(tensor, async_op=True)] if self.layout.ranks > 1 else []

    def wait(self, works: Sequence[dist.Work], part: str | None = None) -> None:
        if works:
            with self._communicating(part):
                for work in works:
                    work.wait()

    def max(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        if self.layout.ranks > 1:
            with self._communicating():
                dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def any(self, flag: bool) -> bool:
        """Whether it is true on any rank. Waits for the device, so it is not for use in a step."""
        return bool(self.max(torch.tensor([flag], dtype=torch.int32, device=self.device)))

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self._shard_group is not None:
            with self._communicating("norm"):
                dist.all_reduce(tensor, group=self._shard_group)
        return tensor

    def stack_shards(self, tensor: Tensor) -> Tensor:
        """Every shard's tensor, along a new first axis."""
        stacked = tensor.new_empty((self.layout.shards_per_sample, *tensor.shape))
        with self._communicating("norm"):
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
        with self._communicating("halo"):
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

    def gather_object(self, value: T) -> list[T]:
        """Every rank's Python value on rank 0, and an empty list elsewhere.

        It goes through the store, since NCCL would open a connection from rank 0 to every other GPU.
        """
        if self.layout.ranks == 1:
            return [value]
        store, keys = self._store_round()
        with self.watchdog.waiting():
            store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
            return [pickle.loads(content) for content in store.multi_get(keys)] if self.rank == 0 else []

    def scatter_object(self, values: Sequence[T]) -> T:
        """This rank's one of rank 0's Python values."""
        if self.layout.ranks == 1:
            return values[0]
        store, keys = self._store_round()
        with self.watchdog.waiting():
            if self.rank == 0:
                store.multi_set(keys, [pickle.dumps(value) for value in values])  # type: ignore[attr-defined]
            value: T = pickle.loads(store.get(keys[self.rank]))
        return value

    def _store_round(self) -> tuple[dist.Store, list[str]]:
        """The store at which the ranks met, and a new key for each rank."""
        assert dist.group.WORLD is not None
        number = next(_store_rounds)
        keys = [f"values/{number}/{rank}" for rank in range(self.layout.ranks)]
        return dist.group.WORLD.get_group_store(), keys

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
