"""The ranks of a `probe` job by node, and second tries for the nodes that seem slow."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from fractalbench.reference.parallel.mesh import Mesh

_RETRIES = 3
_SUSPECT_FACTOR = 1.1


class Nodes:
    """Nodes are numbered in the order of their first ranks."""

    def __init__(self, mesh: Mesh, hosts: Sequence[str]) -> None:
        """`hosts` has the host of each rank."""
        by_host = defaultdict(list)
        for rank, host in enumerate(hosts):
            by_host[host].append(rank)
        self.mesh = mesh
        self.ranks = list(by_host.values())
        self.own = list(by_host).index(hosts[mesh.rank])
        self.local_index = self.ranks[self.own].index(mesh.rank)

    def __len__(self) -> int:
        return len(self.ranks)

    def _of_every_rank(self, value: float | None) -> list[float]:
        values = torch.zeros(self.mesh.layout.ranks, device=self.mesh.device)
        values[self.mesh.rank] = value or 0
        return self.mesh.sum(values).tolist()

    def retry_slow(self, time: float | None, measure: Callable[[list[int]], float | None]) -> float | None:
        """This rank's time, after the nodes that were slower than the median have been timed again.

        A passing disturbance goes away and a fault does not. All ranks call this, and `measure` with the
        numbers of those nodes. A rank that has nothing to time gives None.
        """
        times = self._of_every_rank(time)
        if not any(times):
            return time
        median = statistics.median_low(filter(None, times))
        for _ in range(_RETRIES):
            limit = _SUSPECT_FACTOR * median
            slow = [
                node for node, ranks in enumerate(self.ranks) if any(times[rank] > limit for rank in ranks)
            ]
            if not slow:
                break
            again = measure(slow)
            if time and again:
                # With the others idle a node may beat the median, which must not make them look slow.
                time = min(time, max(again, median))
            times = self._of_every_rank(time)
        return time
