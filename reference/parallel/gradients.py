"""Sums gradients over all ranks, while the backward pass is still running.

Every rank's loss is its share of the global batch's, so replicas and shards alike simply add up.
DistributedDataParallel does not serve: it needs a backward pass on every rank, and a replica may have no
sample.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fractalbench.reference.parallel.mesh import Mesh

BUCKET_BYTES = 32 << 20


class GradientSum:
    """Owns the gradients, as views of flat buckets. A step is `clear`, a backward pass if any, `finish`."""

    def __init__(self, model: nn.Module, mesh: Mesh, bucket_bytes: int = BUCKET_BYTES) -> None:
        self._mesh = mesh
        self.wants_to_stop: Callable[[], bool] = lambda: False
        self._votes: deque[tuple[Tensor, Any]] = deque(maxlen=2)
        groups: list[list[nn.Parameter]] = [[]]
        # The backward pass meets the parameters roughly in reverse.
        for parameter in reversed(list(model.parameters())):
            if sum(member.nbytes for member in groups[-1]) >= bucket_bytes:
                groups.append([])
            groups[-1].append(parameter)

        self._buckets: list[Tensor] = []
        for number, group in enumerate(groups):
            sizes = [parameter.numel() for parameter in group]
            self._buckets.append(group[0].new_zeros(sum(sizes) + 1))
            for parameter, storage in zip(group, self._buckets[-1][:-1].split(sizes), strict=True):
                parameter.grad = storage.as_strided(parameter.shape, parameter.stride())
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, number))
        self._sizes = [len(group) for group in groups]
        self._missing = list(self._sizes)
        self._started = 0
        self._works: list[dist.Work] = []

    def clear(self) -> None:
        for bucket in self._buckets:
            bucket.zero_()
        self._missing, self._started, self._works = list(self._sizes), 0, []

    def finish(self, wants_to_stop: bool = False) -> None:
        if wants_to_stop or self.wants_to_stop():
            self._buckets[-1][-1].fill_(1)
        self._missing = [0] * len(self._buckets)
        self._start_complete_buckets(len(self._buckets))
        self._mesh.wait(self._works, "gradients")
        if self._mesh.device.type != "cpu":
            votes = self._buckets[-1][-1].to("cpu", non_blocking=True)
            self._votes.append(
                (votes, torch.get_device_module(self._mesh.device).current_stream().record_event())
            )

    def stop_is_agreed(self) -> bool:
        """Whether any rank wants to stop; all get the same answer. The vote rides in the last bucket."""
        if self._mesh.device.type == "cpu":
            return bool(self._buckets[-1][-1])
        # The vote of the step before, which has arrived without the device having to drain.
        votes, arrival = self._votes[0]
        arrival.synchronize()
        return bool(votes)

    def _arrived(self, bucket: int, _: Tensor) -> None:
        self._missing[bucket] -= 1
        self._start_complete_buckets(len(self._buckets) - 1)

    def _start_complete_buckets(self, limit: int) -> None:
        # Strictly in order, so that all ranks issue the same collectives in the same sequence.
        while self._started < limit and not self._missing[self._started]:
            self._works += self._mesh.start_sum(self._buckets[self._started])
            self._started += 1
