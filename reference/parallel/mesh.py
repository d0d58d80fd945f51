"""One rank's view of the mesh of replicas x shards. All communication in training goes through here.

A single rank is a mesh of one, whose collectives have nothing to do.
"""

import itertools
import pickle
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from fractalbench.reference.layout import DIRECT_SUM_SHARDS, Layout
from fractalbench.reference.runtime.stopwatch import Annotate, Stopwatch
from fractalbench.reference.runtime.watchdog import Watchdog

T = TypeVar("T")

_handles = itertools.count()
_meshes: "weakref.WeakValueDictionary[int, Mesh]" = weakref.WeakValueDictionary()
# All ranks pass values through the store equally often, so this gives each occasion one name.
_store_rounds = itertools.count()


def mesh_of(handle: int) -> "Mesh":
    """Custom operators take only tensors and numbers, so they are given a mesh's handle."""
    return _meshes[handle]


def _new_shard_group(layout: Layout, device: torch.device, timeout: timedelta | None) -> dist.ProcessGroup:
    device_mesh = init_device_mesh(
        device.type,
        (layout.replicas, layout.shards_per_sample),
        mesh_dim_names=("replica", "shard"),
        # Naming the backend gives even a lone replica a group of its own, apart from that of the gradients.
        backend_override={"shard": dist.get_backend()},
    )
    group = device_mesh.get_group("shard")
    # Intel's library cannot change a group's timeout in every supported PyTorch.
    if timeout and device.type != "xpu":
        group.set_timeout(timeout)
    return group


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
        self._annotate = annotate
        self.handle = next(_handles)
        _meshes[self.handle] = self
        self._shard_group = None
        if self.is_connected and layout.is_sharded:
            with watchdog.waiting():
                self._shard_group = _new_shard_group(layout, device, timeout)
            # NCCL wants all ranks of a group in its first operation, which halo exchange cannot promise.
            self.sum_over_shards(torch.zeros(1, device=device))

    @property
    def is_connected(self) -> bool:
        return self.layout.ranks > 1

    @property
    def speaks_for_replica(self) -> bool:
        """True on one shard of each replica, so that what all its shards know is counted once."""
        return self.rank % self.layout.shards_per_sample == 0

    @contextmanager
    def _communicating(self, part: str | None = None) -> Iterator[None]:
        """Only a step's communication has a `part`, and is timed."""
        span = self.stopwatch.span(part) if part else nullcontext()
        with self.watchdog.waiting(), self._annotate("communication"), span:
            yield

    # What a step uses.

    def start_halo_exchange(
        self, outgoing: Tensor, rows_by_peer: dict[int, int]
    ) -> tuple[Tensor, list[dist.Work]]:
        """Sends each peer its rows of a table, which the caller keeps until after `wait`.

        The returned table then holds as many rows from each.
        """
        incoming = torch.empty_like(outgoing)
        rows = list(rows_by_peer.values())
        sent = dict(zip(rows_by_peer, outgoing.split(rows), strict=True))
        received = dict(zip(rows_by_peer, incoming.split(rows), strict=True))
        with self._communicating("halo"):
            return incoming, self._start_send_and_receive(sent, received)

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        """Of a small, contiguous tensor, in place."""
        if self._shard_group is not None:
            with self._communicating("norm"):
                if self.device.type == "cpu" and self.layout.shards_per_sample <= DIRECT_SUM_SHARDS:
                    self._sum_in_one_round(tensor)
                else:
                    dist.all_reduce(tensor, group=self._shard_group)
        return tensor

    def start_sum(self, tensor: Tensor) -> list[dist.Work]:
        """Over all ranks, in place."""
        return [dist.all_reduce(tensor, async_op=True)] if self.is_connected else []

    def wait(self, works: Sequence[dist.Work], part: str | None = None) -> None:
        if works:
            with self._communicating(part):
                for work in works:
                    work.wait()

    def _sum_in_one_round(self, tensor: Tensor) -> None:
        """gloo's all-reduce is a ring, which pays the network's latency twice for every shard."""
        shards = self.layout.shards_of_replica(self.rank)
        stacked = tensor.expand(len(shards), *tensor.shape).clone()
        received = {peer: row for peer, row in zip(shards, stacked, strict=True) if peer != self.rank}
        for work in self._start_send_and_receive(dict.fromkeys(received, tensor), received):
            work.wait()
        torch.sum(stacked, 0, out=tensor)

    def _start_send_and_receive(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor]
    ) -> list[dist.Work]:
        receives = [dist.P2POp(dist.irecv, into, peer, self._shard_group) for peer, into in received.items()]
        sends = [dist.P2POp(dist.isend, tensor, peer, self._shard_group) for peer, tensor in sent.items()]
        return dist.batch_isend_irecv(receives + sends)

    # Between steps.

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        if self.is_connected:
            with self._communicating():
                dist.all_reduce(tensor)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        if self.is_connected:
            with self._communicating():
                dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def any(self, flag: bool) -> bool:
        """Whether it is true on any rank."""
        return bool(self.max(torch.tensor([flag], dtype=torch.int32, device=self.device)))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From rank 0, in place."""
        if self.is_connected:
            with self.watchdog.waiting():
                dist.broadcast(tensor, src=0)
        return tensor

    def barrier(self) -> None:
        """Returns once every rank's device has finished its work."""
        self.sum(torch.zeros(1, device=self.device))
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()

    def broadcast_object(self, value: T) -> T:
        """Rank 0's Python value."""
        values = [value]
        if self.is_connected:
            with self.watchdog.waiting():
                dist.broadcast_object_list(values, src=0)
        return values[0]

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's Python value. What each rank receives grows with the machine."""
        values: list[Any] = [value] * self.layout.ranks
        if self.is_connected:
            with self.watchdog.waiting():
                dist.all_gather_object(values, value)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Every rank's Python value on rank 0, and an empty list elsewhere.

        It goes through the store, since NCCL would open a connection from rank 0 to every other GPU.
        """
        if not self.is_connected:
            return [value]
        store, keys = self._store_round()
        with self.watchdog.waiting():
            store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
            return [pickle.loads(content) for content in store.multi_get(keys)] if self.rank == 0 else []

    def scatter_object(self, values: Sequence[T]) -> T:
        """This rank's one of rank 0's Python values."""
        if not self.is_connected:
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
