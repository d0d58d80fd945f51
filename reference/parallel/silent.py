"""One rank of any layout, alone: its communication is counted and skipped."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fractalbench.reference.layout import Layout
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.runtime.stopwatch import COMMUNICATION
from fractalbench.reference.runtime.watchdog import Watchdog


@dataclass(frozen=True)
class Traffic:
    """What a rank receives. An all-reduce counts as one message, of its tensor's size."""

    calls: int = 0
    messages: int = 0
    bytes: int = 0


class SilentMesh(Mesh):
    """Needs no process group. A rank gets back what it sends, so its values stay finite but mean nothing."""

    def __init__(self, layout: Layout, rank: int, device: torch.device, watchdog: Watchdog) -> None:
        super().__init__(layout, rank, device, watchdog)
        self.traffic = dict.fromkeys(COMMUNICATION, Traffic())

    @property
    def is_connected(self) -> bool:
        return False

    def take_traffic(self) -> dict[str, Traffic]:
        """Since the last call."""
        traffic = self.traffic
        self.traffic = dict.fromkeys(COMMUNICATION, Traffic())
        return traffic

    def start_sum(self, tensor: Tensor) -> list[dist.Work]:
        if self.layout.ranks > 1:
            self._count("gradients", 1, tensor)
        return []

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        if self.layout.is_sharded:
            self._count("norm", 1, tensor)
        return tensor

    def start_halo_exchange(
        self, outgoing: Tensor, rows_by_peer: dict[int, int]
    ) -> tuple[Tensor, list[dist.Work]]:
        self._count("halo", len(rows_by_peer), outgoing)
        return outgoing, []

    def _count(self, part: str, messages: int, tensor: Tensor) -> None:
        before = self.traffic[part]
        self.traffic[part] = Traffic(
            before.calls + 1, before.messages + messages, before.bytes + tensor.nbytes
        )
