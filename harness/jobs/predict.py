"""The `predict` job: a volume's mask and a run's prediction, each seen along the three axes.

It runs on the campaign's own ranks and returns only the views, so it works at every size.
"""

import torch
from torch import Tensor

from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.layout import Box
from fractalbench.reference.model import weights
from fractalbench.reference.runtime import device as devices
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog
from fractalbench.reference.training.worker import open_mesh, start_worker

_PIXELS = 128


def views(labels: Tensor, box: Box, edge: int) -> Tensor:
    """(3, edge, edge): along each axis, 256 x the place of the last occupied voxel plus its label, or 0."""
    seen = torch.zeros((3, edge, edge), dtype=torch.int32, device=labels.device)
    for axis, along in enumerate(box):
        places = torch.arange(along.start, along.stop, dtype=torch.int32, device=labels.device)
        lines = labels.movedim(axis, -1)
        rows, columns = (slice(other.start, other.stop) for n, other in enumerate(box) if n != axis)
        seen[axis, rows, columns] = (256 * places + lines).where(lines > 0, 0).amax(-1)
    return seen


@torch.no_grad()
def predict(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome:
    edge = job.settings.edge
    with open_mesh(job, rank, watchdog) as mesh, start_worker(job, mesh) as worker:
        weights.load_weights(worker.trainer.model, job.weights)
        number = worker.manifest.validation[0]
        box = mesh.layout.box(rank.index, edge, job.settings.bottleneck_edge)
        seen, wrong = torch.zeros((2, 3, edge, edge), dtype=torch.int32, device=mesh.device), 0
        (batch,) = worker.loader.batches([[number]])
        if batch.samples:
            half = devices.AUTOCAST.get(worker.precision)
            with torch.autocast(mesh.device.type, half, enabled=half is not None):
                mask, predicted = batch.masks[0], worker.trainer.model(batch.images)[0].argmax(0).byte()
            seen = torch.stack([views(mask, box, edge), views(predicted, box, edge)])
            wrong = int((mask != predicted).sum())
        pixels = min(edge, _PIXELS)
        seen = mesh.max(seen).view(2, 3, pixels, edge // pixels, pixels, -1).amax((3, 5))
        measured = {
            "volume": number,
            "edge": edge,
            "palette": worker.manifest.palette,
            "occupied": sum(worker.manifest.volumes[number].label_counts[1:]),
            "wrong": sum(mesh.all_gather_object(wrong)),
            "views": seen.tolist(),
        }
    return Outcome("success", f"predicted volume {number}", measured)
