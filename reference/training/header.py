"""What the log says about a run before its clock starts, and what the user should know by then."""

import json
import os
from dataclasses import asdict

import torch

from fractalbench import rules
from fractalbench.reference import provenance
from fractalbench.reference.runtime import cores, machine, transport
from fractalbench.reference.runtime.device import measure_accelerator
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.training.worker import Worker

_LOGGED_HOSTS = 1000


def _surroundings(worker: Worker) -> dict[str, object]:
    """The code and the machine. This reads many files, so only rank 0 does it."""
    job = worker.job
    container = (job.log_header.get("container") or {}) | (provenance.image_build() or {})
    found: dict[str, object] = {
        "reference_digest": provenance.reference_digest(),
        "software": provenance.software_versions(),
        "container": container or None,
        "machine": machine.measure_host() | measure_accelerator(worker.mesh.device),
    }
    if job.nodes > 1:
        found["transport"] = transport.describe().text
    if job.is_instance:
        found["hosts"] = list(dict.fromkeys(json.loads(job.work.hosts.read_bytes())))[:_LOGGED_HOSTS]
    return found


def describe(worker: Worker) -> dict[str, object]:
    """What is about to run, with what the ranks chose in place of each `auto`."""
    job = worker.job
    device = worker.mesh.device
    return {
        **job.log_header,
        "log_format_version": rules.LOG_FORMAT_VERSION,
        "rules_version": rules.VERSION,
        **(_surroundings(worker) if worker.mesh.rank == 0 else {}),
        "dataset_digest": worker.manifest.digest,
        "number_of_nodes": job.nodes,
        "number_of_ranks": job.ranks,
        "accelerators_per_node": 0 if device.type == "cpu" else job.ranks_per_node,
        "threads_per_rank": torch.get_num_threads(),
        "seed": job.settings.training_seed,
        "global_batch_size": job.global_batch_size,
        "train_samples": len(worker.manifest.training),
        "eval_samples": len(worker.manifest.validation),
        **asdict(job.settings),
        "device": device.type,
        "precision": worker.precision,
        "dataloader_num_workers": worker.loader.workers,
    }


def warn_of_slow_setup(worker: Worker, progress: Progress) -> None:
    """Of what would lower the score without any other sign."""
    if worker.mesh.rank != 0:
        return
    if worker.job.nodes > 1 and (found := transport.describe()).is_tcp:
        progress.warn(f"the nodes communicate over TCP ({found.text}). {found.remedy}")
    share = worker.share
    if cores.is_pinned() and share.local_ranks > 1 and share.cpus <= len(cores.affinity()) // 2:
        progress.warn(
            "OpenMP binds its threads, but the ranks of a node may use the same CPUs, so it binds them all "
            "to the first few. Have the launcher bind each rank, or unset OMP_PROC_BIND and OMP_PLACES."
        )
    wanted = cores.openmp_limit(os.environ)
    if worker.mesh.device.type == "cpu" and wanted and wanted > share.cpus:
        progress.warn(
            f"OpenMP's variables allow {wanted} threads, but a rank has only {share.cpus} CPU(s). "
            "Check the launcher's binding and the job's CPU limit."
        )
