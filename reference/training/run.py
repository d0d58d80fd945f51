"""The `train` job: all that comes before the clock starts and after it stops."""

import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch
import torch.distributed as dist

from fractalbench import rules
from fractalbench.reference import atomic, provenance
from fractalbench.reference.datagen.manifest import DataFolder, Manifest
from fractalbench.reference.errors import RunError
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.parallel import cores, rendezvous
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.parallel.ranks import Rank
from fractalbench.reference.parallel.watchdog import Watchdog
from fractalbench.reference.progress import Progress
from fractalbench.reference.training import device as devices
from fractalbench.reference.training import log as logs
from fractalbench.reference.training import stats, storage, weights
from fractalbench.reference.training.epochs import Epochs
from fractalbench.reference.training.loader import Loader
from fractalbench.reference.training.trainer import Trainer


@contextmanager
def open_mesh(job: Job, rank: Rank, watchdog: Watchdog) -> Iterator[Mesh]:
    device = devices.bind_device(job.settings.device, rank.local_index)
    if rank.size > 1:
        with watchdog.waiting():
            rendezvous.connect(job, rank, device)
    watchdog.asynchronous = device.type != "cpu" and rank.size > 1
    mesh = Mesh(job.layout, rank.index, device, watchdog, rendezvous.timeout(job))
    yield mesh
    if rank.size > 1:
        mesh.barrier()
        dist.destroy_process_group()


def take_seat(job: Job, mesh: Mesh, seats: list[cores.Seat]) -> int:
    """Checks that the ranks lie as the job says, and sets torch's threads. Returns this rank's CPUs."""
    hosts = [seat.host for seat in seats]
    if mesh.rank == 0:
        atomic.write_json(job.work.hosts, hosts)
    if len(set(hosts)) != job.nodes:
        raise RunError(
            f"the job is for {job.nodes} node(s), but its ranks are on {len(set(hosts))}. "
            "Correct system.nodes or the launcher's placement."
        )
    cpus = cores.share(seats, mesh.rank)
    threads = cores.compute_threads(cpus, mesh.device.type != "cpu")
    limit = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(min(threads, int(limit)) if limit.isdecimal() and int(limit) else threads)
    return cpus


def read_manifest(job: Job, mesh: Mesh) -> Manifest:
    folder = DataFolder.of(job.settings)
    try:
        manifest = Manifest.read(folder)
    except FileNotFoundError as error:
        raise RunError(
            f"there is no data set at {folder.path}. Generate it, in a folder that every node sees."
        ) from error
    expected = mesh.collect(job.dataset_digest or manifest.digest)[0]
    if manifest.digest != expected:
        raise RunError(
            f"this rank sees a data set with digest {manifest.digest} at {folder.path}, not {expected}. "
            "Give every node the same, freshly generated one."
        )
    return manifest


def _description(job: Job, mesh: Mesh, precision: str, workers: int) -> dict[str, object]:
    """What is about to run, with what the ranks chose in place of each `auto`."""
    settings = job.settings
    chosen = {"device": mesh.device.type, "precision": precision, "dataloader_num_workers": workers}
    return {
        **job.log_header,
        "log_format_version": logs.FORMAT_VERSION,
        "rules_version": rules.VERSION,
        "reference_digest": provenance.reference_digest(),
        "software": provenance.software_versions(),
        "number_of_nodes": job.nodes,
        "number_of_ranks": job.ranks,
        "accelerators_per_node": 0 if mesh.device.type == "cpu" else job.ranks_per_node,
        "replicas": mesh.layout.replicas,
        "device_name": devices.device_name(mesh.device),
        "threads_per_rank": torch.get_num_threads(),
        "seed": settings.training_seed,
        "global_batch_size": settings.local_batch_size * mesh.layout.replicas,
        "train_samples": settings.training_volumes,
        "eval_samples": settings.validation_volumes,
        **{key: value for key, value in (asdict(settings) | chosen).items() if key != "dataset_dir"},
    }


def train(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome:
    settings, folder = job.settings, DataFolder.of(job.settings)
    log = logs.RunLog(job.log if rank.index == 0 else None)
    log.start("init_start")
    with open_mesh(job, rank, watchdog) as mesh:
        seats = mesh.collect(cores.Seat.here())
        cpus = take_seat(job, mesh, seats)
        precision = devices.choose_precision(settings.precision, mesh.device)
        devices.configure_kernels(settings, precision, mesh.device)
        manifest = read_manifest(job, mesh)
        trainer = Trainer(settings, manifest, weights.initial_model(settings), mesh, precision)
        with Loader(settings, manifest, mesh, cpus) as loader:
            log.events(_description(job, mesh, precision, loader.workers))
            log.event("dataset_digest", manifest.digest)
            if rank.index == 0:
                log.event("dataset_storage", asdict(storage.survey(folder, manifest)))
            epochs = Epochs(job, manifest, mesh, trainer, loader, log, progress)
            epochs.warm_up()
            first_on_host = [seat.host for seat in seats].index(seats[rank.index].host) == rank.index
            evicted = not first_on_host or storage.evict(storage.input_files(folder))
            log.event("cache_clear", all(mesh.collect(evicted)))
            log.end("init_stop")

            mesh.barrier()
            log.start("run_start")
            mesh.barrier()  # No rank reads a sample before the clock has started.
            ending = epochs.run()
            mesh.barrier()
            log.end("run_stop", status="success" if ending.success else "aborted", reason=ending.message)

        log.event("step_time_s", statistics.median(epochs.step_times))
        log.event("bytes_read", sum(mesh.collect(loader.bytes_read)))
        log.event("rank_times", stats.condense(mesh.collect(epochs.times)))
        if rank.index == 0:
            log.event("weights_digest", weights.save_weights(trainer.model, job.weights))
    return Outcome("success" if ending.success else "failed", ending.message, manifest.digest)
