"""A rank that is ready to compute: connected to the others, with its data, model and threads."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fractalbench.reference.job import Job
from fractalbench.reference.manifest import Manifest
from fractalbench.reference.model import weights
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.runtime import atomic, cores, rendezvous
from fractalbench.reference.runtime import device as devices
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog
from fractalbench.reference.training import schedule
from fractalbench.reference.training.loader import Loader
from fractalbench.reference.training.trainer import Trainer


@dataclass(frozen=True)
class Worker:
    job: Job
    mesh: Mesh
    hosts: list[str]
    precision: str
    manifest: Manifest
    trainer: Trainer
    loader: Loader

    def training_plan(self, epoch: int) -> list[Sequence[int]]:
        order = schedule.epoch_order(self.job.settings.training_seed, epoch, self.manifest.training)
        return schedule.global_batches(order, self.job.global_batch_size)

    def validation_plan(self) -> list[Sequence[int]]:
        return schedule.global_batches(self.manifest.validation, self.job.global_batch_size)


@contextmanager
def open_mesh(job: Job, rank: Rank, watchdog: Watchdog) -> Iterator[Mesh]:
    device = devices.bind_device(job.settings.device, rank.local_index)
    timeout = rendezvous.timeout(job.stall_timeout)
    with cores.threads_that_do_not_preempt(device.type == "cpu" and rank.size > 1):
        if rank.size > 1:
            with watchdog.waiting():
                rendezvous.connect(job.work, rank, job.nodes, device, timeout)
        watchdog.asynchronous = device.type != "cpu" and rank.size > 1
        mesh = Mesh(job.layout, rank.index, device, watchdog, timeout)
    yield mesh
    if rank.size > 1:
        mesh.barrier()
        dist.destroy_process_group()


def _check_placement(job: Job, mesh: Mesh, hosts: list[str]) -> None:
    if mesh.rank == 0:
        atomic.write_json(job.work.hosts, hosts)
    if len(set(hosts)) != job.nodes:
        raise RunError(
            f"the job is for {job.nodes} node(s), but its ranks are on {len(set(hosts))}. "
            "Correct system.nodes or the launcher's placement."
        )


def set_threads(cpus: int, device: torch.device) -> None:
    threads = cores.compute_threads(cpus, device.type != "cpu")
    limit = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(min(threads, int(limit)) if limit.isdecimal() and int(limit) else threads)


def _read_manifest(job: Job, mesh: Mesh) -> Manifest:
    try:
        manifest = Manifest.read(job.data)
    except FileNotFoundError as error:
        raise RunError(
            f"there is no data set at {job.dataset}. Generate it, in a folder that every node sees."
        ) from error
    expected = mesh.broadcast_object(job.dataset_digest or manifest.digest)
    if manifest.digest != expected:
        raise RunError(
            f"this rank sees a data set with digest {manifest.digest} at {job.dataset}, not {expected}. "
            "Give every node the same, freshly generated one."
        )
    return manifest


@contextmanager
def start_worker(job: Job, mesh: Mesh) -> Iterator[Worker]:
    settings, placements = job.settings, mesh.all_gather_object(cores.Placement.here())
    hosts, cpus = [placement.host for placement in placements], cores.share(placements, mesh.rank)
    _check_placement(job, mesh, hosts)
    set_threads(cpus, mesh.device)
    precision = devices.choose_precision(settings.precision, mesh.device)
    devices.configure_kernels(settings, precision, mesh.device)
    manifest = _read_manifest(job, mesh)
    trainer = Trainer(settings, manifest, weights.initial_model(settings), mesh, precision)
    with Loader(settings, job.data, manifest, mesh, cpus) as loader:
        yield Worker(job, mesh, hosts, precision, manifest, trainer, loader)
