"""The `train` job: one segment of a run, and all that comes before its clock starts and after it stops."""

import statistics
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from fractalbench import rules
from fractalbench.reference import provenance
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.model import weights
from fractalbench.reference.runtime import atomic, lock, machine
from fractalbench.reference.runtime.device import forget_peak_memory, measure_accelerator, peak_memory
from fractalbench.reference.runtime.log import RunLog, earlier_records
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.stop import StopRequest
from fractalbench.reference.runtime.watchdog import Watchdog
from fractalbench.reference.training import stats, storage
from fractalbench.reference.training.checkpoints import Checkpoints
from fractalbench.reference.training.epochs import Epochs, warm_up
from fractalbench.reference.training.profiling import Profiler
from fractalbench.reference.training.state import Ending, RunState, identity, require_same
from fractalbench.reference.training.worker import Worker, open_mesh, start_worker

_LAYOUT = ("number_of_nodes", "number_of_ranks", "dc_num_shards", "local_batch_size", "device")


def _describe(worker: Worker) -> dict[str, object]:
    """What is about to run, with what the ranks chose in place of each `auto`."""
    job, device = worker.job, worker.mesh.device
    return {
        **job.log_header,
        "log_format_version": rules.LOG_FORMAT_VERSION,
        "rules_version": rules.VERSION,
        "reference_digest": provenance.reference_digest(),
        "software": provenance.software_versions(),
        "container": (job.log_header.get("container") or {}) | (provenance.image_build() or {}) or None,
        "dataset_digest": worker.manifest.digest,
        "number_of_nodes": job.nodes,
        "number_of_ranks": job.ranks,
        "accelerators_per_node": 0 if device.type == "cpu" else job.ranks_per_node,
        "machine": machine.measure_host() | measure_accelerator(device),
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


def _clear_caches(worker: Worker, log: RunLog) -> None:
    rank, files = worker.mesh.rank, storage.input_files(worker.job.data)
    found = asdict(storage.survey(worker.job.data, worker.manifest)) if rank == 0 else {}
    worker.mesh.barrier()
    first_on_host = worker.hosts.index(worker.hosts[rank]) == rank
    log.event("dataset_storage", found)
    log.event("cache_clear", all(worker.mesh.all_gather_object(not first_on_host or storage.evict(files))))


def _conclude(
    worker: Worker, epochs: Epochs, state: RunState, ending: Ending, log: RunLog, at_ms: int
) -> None:
    """The weights come first, so a log that has `run_stop` belongs to a whole result."""
    times, peaks = epochs.rank_times(), worker.mesh.all_gather_object(peak_memory(worker.mesh.device))
    if worker.mesh.rank == 0:
        digest = weights.save_weights(worker.trainer.model, worker.job.weights)
        step_time = statistics.median(state.full_step_seconds) if state.full_step_seconds else None
        with log.together():
            status = "success" if ending.status == "success" else "aborted"
            log.end("run_stop", at_ms, status=status, reason=ending.message)
            log.events(
                {"weights_digest": digest, "step_time_s": step_time, "rank_times": stats.condense(times)}
            )
            log.event("bytes_read", sum(rank.bytes_read for rank in times))
            log.event("peak_memory", {key: max(peak[key] for peak in peaks) for key in peaks[0]})


def _segment(
    worker: Worker, earlier: dict[str, Any], log: RunLog, progress: Progress, stop: StopRequest
) -> Ending:
    job, mesh, description = worker.job, worker.mesh, _describe(worker)
    fixed = identity(job.settings, job.global_batch_size, worker.precision)
    checkpoints = Checkpoints(job.checkpoints, fixed, worker.trainer, mesh, job.settings.async_save)
    if earlier:
        require_same(
            {key: record["value"] for key, record in earlier.items()}, fixed, f"the run of {job.log}"
        )
    else:
        checkpoints.require_none()
        log.events(description)
    if finished := earlier.get("run_stop", {}).get("metadata"):
        return Ending("success" if finished["status"] == "success" else "failed", finished["reason"])

    warm_up(worker, progress)
    forget_peak_memory(mesh.device)
    restored = checkpoints.restore(progress) if earlier else None
    state = restored or RunState()
    epochs = Epochs(worker, state, checkpoints, log, progress, stop)
    profiler = Profiler(job.stats.parent / "profile", mesh.rank, progress)
    mesh.stopwatch.annotate = profiler.region
    _clear_caches(worker, log)
    if any(mesh.all_gather_object(stop.requested)):
        return Ending("stopped", "stopped before training")
    if not earlier:
        log.end("init_stop")
    elif not state.ending:
        progress.note(f"continuing in epoch {state.epoch}, after step {len(state.losses)}")

    mesh.barrier()
    began_ms = log.now_ms()
    if not earlier:
        log.start("run_start", began_ms)
    log.start(
        "segment_start",
        began_ms,
        checkpoint=restored and restored.position,
        progress_interval_s=rules.PROGRESS_INTERVAL_S,
        **{key: description[key] for key in (*_LAYOUT, "reference_digest")},
    )
    mesh.barrier()  # No rank reads a sample before the clock has started.
    with log.showing_life(), profiler.recording():
        ending = epochs.run()
        mesh.barrier()
    ended_ms = log.now_ms()

    if ending.status == "stopped":
        log.end("segment_stop", ended_ms)
    else:
        _conclude(worker, epochs, state, ending, log, ended_ms)
    seconds = (ended_ms - began_ms) / 1000
    score = {"fom": 1e6 / seconds} if ending.status == "success" and not earlier else {}
    profiler.finish(description | {"status": ending.status, "segment_s": seconds} | score)
    return ending


def train(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress, stop: StopRequest) -> Outcome:
    """Starts the run, or continues it if its log shows that it has started."""
    log, earlier = RunLog(job.log if rank.index == 0 else None), {}
    with ExitStack() as stack:
        if rank.index == 0:
            for folder in {job.log.parent, job.stats.parent, job.weights.parent}:
                folder.mkdir(parents=True, exist_ok=True)
                atomic.remove_abandoned(folder)
            stack.enter_context(lock.exclusive(job.stats.parent / ".run.lock", str(job.log)))
            earlier = earlier_records(job.log)
            log.open(keep=bool(earlier))
            if not earlier:
                log.start("init_start")
        mesh = stack.enter_context(open_mesh(job, rank, watchdog))
        worker = stack.enter_context(start_worker(job, mesh))
        ending = _segment(worker, mesh.broadcast_object(earlier), log, progress, stop)
    return Outcome(ending.status, ending.message)
