"""Steps on synthetic data before the clock starts, in which kernels are chosen and compiled."""

from collections.abc import Iterator

from fractalbench.reference.runtime.device import is_emulated
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.stop import StopRequest
from fractalbench.reference.training.loader import Batch
from fractalbench.reference.training.schedule import GlobalBatch
from fractalbench.reference.training.worker import Worker


def _each_size(plan: list[GlobalBatch], repeats: int) -> list[GlobalBatch]:
    """An epoch's last batch may be smaller than the others, and then needs kernels of its own."""
    by_size = {len(global_samples): global_samples for global_samples in plan}
    return [global_samples for global_samples in by_size.values() for _ in range(repeats)]


def warm_up(worker: Worker, progress: Progress, stop: StopRequest | None = None) -> bool:
    """Returns False if it ended early, because some rank was asked to stop."""
    if is_emulated(worker.precision, worker.mesh.device):
        progress.warn(
            f"this {worker.mesh.device.type} has no {worker.precision} instructions, and emulating them may "
            "be many times slower. Use precision fp32 (in ScaFFold's terms, torch_amp: 0)."
        )
    if worker.job.settings.torch_compile:
        progress.note("the first steps compile the network, which may take minutes")
    repeats = worker.job.settings.warmup_batches
    training = _each_size(worker.training_plan(1), repeats)
    validation = _each_size(worker.validation_plan(), repeats)
    total = len(training) + len(validation)
    done = 0

    def synthetic(plan: list[GlobalBatch]) -> Iterator[Batch]:
        nonlocal done
        for global_samples in plan:
            if stop and worker.mesh.any(stop.requested):
                return
            progress.advance("warming up", done, total)
            yield worker.loader.synthetic(global_samples)
            done += 1

    worker.trainer.warm_up(synthetic(training), synthetic(validation))
    return done == total
