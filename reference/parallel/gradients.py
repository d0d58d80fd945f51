"""Sums gradients over all ranks, while the backward pass is still running.

Every rank's loss is its share of the global batch's, so replicas and shards alike simply add up.
DistributedDataParallel does not serve: it needs a backward pass on every rank, and a replica may have no sample.
"""

from functools import partial

import torch.distributed as dist
from torch import Tensor, nn

from fractalbench.reference.parallel.mesh import Mesh

BUCKET_BYTES = 32 << 20


class GradientSum:
    """Owns the gradients, as views of flat buckets. Call `clear`, at most one backward pass, then `finish`."""

    def __init__(self, model: nn.Module, mesh: Mesh, bucket_bytes: int = BUCKET_BYTES) -> None:
        self._mesh = mesh
        groups: list[list[nn.Parameter]] = [[]]
        # The backward pass meets the parameters roughly in reverse.
        for parameter in reversed(list(model.parameters())):
            if sum(member.nbytes for member in groups[-1]) >= bucket_bytes:
                groups.append([])
            groups[-1].append(parameter)

        self._buckets: list[Tensor] = []
        for number, group in enumerate(groups):
            sizes = [parameter.numel() for parameter in group]
            self._buckets.append(group[0].new_zeros(sum(sizes)))
            for parameter, storage in zip(group, self._buckets[-1].split(sizes), strict=True):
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

    def finish(self) -> None:
        self._missing = [0] * len(self._buckets)
        self._start_complete_buckets()
        self._mesh.wait(self._works)

    def _arrived(self, bucket: int, _: Tensor) -> None:
        self._missing[bucket] -= 1
        self._start_complete_buckets()

    def _start_complete_buckets(self) -> None:
        # Strictly in order, so that all ranks issue the same collectives in the same sequence.
        while self._started < len(self._buckets) and not self._missing[self._started]:
            self._works += self._mesh.start_sum(self._buckets[self._started])
            self._started += 1
