"""Reads a rank's block of its samples. One pool of threads serves training and validation."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fractalbench.reference.datagen import dense, sparse
from fractalbench.reference.manifest import DataFolder, Manifest
from fractalbench.reference.model.unet import IMAGE_CHANNELS
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.runtime import cores
from fractalbench.reference.settings import Settings


@dataclass(frozen=True)
class Batch:
    """One rank's part of a global batch. N may be 0."""

    global_samples: Sequence[int]
    samples: Sequence[int]
    images: Tensor
    """(N, 3, D, H, W) float32, channels last."""
    masks: Tensor
    """(N, D, H, W) uint8."""
    label_counts: Tensor
    """(N, classes) int64, of the whole samples."""


class Loader:
    def __init__(
        self, settings: Settings, folder: DataFolder, manifest: Manifest, mesh: Mesh, cpus: int
    ) -> None:
        self._folder, self._manifest, self._mesh = folder, manifest, mesh
        self._box = mesh.layout.box(mesh.rank, settings.edge, settings.bottleneck_edge)
        self._colours = sparse.colours(manifest.palette)
        self._accelerated = mesh.device.type != "cpu"
        self.workers = cores.loader_workers(settings.dataloader_num_workers, cpus, self._accelerated)
        self._pool = ThreadPoolExecutor(self.workers, thread_name_prefix="loader") if self.workers else None
        # Enough batches ahead to give every worker a sample.
        self._ahead = -(-self.workers // settings.local_batch_size)
        self.bytes_read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def batches(self, global_batches: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """Reads nothing until the first batch is asked for."""
        requests = (self._request(samples) for samples in global_batches)
        pending = deque(itertools.islice(requests, self._ahead))
        for _ in global_batches:
            pending.extend(itertools.islice(requests, 1))
            batch, reads = pending.popleft()
            self.bytes_read += sum(read if isinstance(read, int) else read.result() for read in reads)
            yield self._to_device(batch)

    def synthetic(self, global_samples: Sequence[int]) -> Batch:
        """A batch with the shapes of a real one, made without reading or drawing anything."""
        batch = self._allocate(global_samples)
        pattern = torch.arange(batch.masks.shape[-1]) % len(self._colours)
        batch.masks.copy_(pattern)
        batch.images.movedim(1, -1).copy_(torch.from_numpy(self._colours)[pattern])
        return self._to_device(batch)

    def _allocate(self, global_samples: Sequence[int]) -> Batch:
        samples = self._mesh.layout.samples(self._mesh.rank, global_samples)
        shape, pinned = (len(samples), *map(len, self._box)), self._accelerated
        counts = torch.empty((len(samples), len(self._colours)), dtype=torch.int64, pin_memory=pinned)
        for row, number in zip(counts.numpy(), samples, strict=True):
            row[:] = self._manifest.volumes[number].label_counts
        images = torch.empty((*shape, IMAGE_CHANNELS), dtype=torch.float32, pin_memory=pinned)
        masks = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
        return Batch(global_samples, samples, images.movedim(-1, 1), masks, counts)

    def _request(self, global_samples: Sequence[int]) -> tuple[Batch, list[Future[int] | int]]:
        batch = self._allocate(global_samples)
        places = zip(batch.samples, batch.images.movedim(1, -1).numpy(), batch.masks.numpy(), strict=True)
        pool = self._pool
        return batch, [pool.submit(self._read, *place) if pool else self._read(*place) for place in places]

    def _read(self, number: int, image: sparse.Image, mask: sparse.Labels) -> int:
        path, edge = self._folder.volume(self._folder.input, number), self._folder.settings.edge
        if self._folder.input == "dense":
            return dense.read_box(path, edge, self._box, image, mask)
        return sparse.SparseVolume.open(path, edge).paint(self._box, self._colours, image, mask)

    def _to_device(self, batch: Batch) -> Batch:
        tensors = (batch.images, batch.masks, batch.label_counts)
        moved = (tensor.to(self._mesh.device, non_blocking=True) for tensor in tensors)
        return Batch(batch.global_samples, batch.samples, *moved)
