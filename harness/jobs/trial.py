"""The `trial` job: the first steps and validation batches of a run, timed. It keeps no weights."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fractalbench import rules
from fractalbench.harness.jobs.parameters import read_parameters
from fractalbench.harness.jobs.trial_rehearsal import rehearse
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.layout import Layout
from fractalbench.reference.runtime import cores, machine
from fractalbench.reference.runtime import device as devices
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog
from fractalbench.reference.training import schedule, stats
from fractalbench.reference.training.steps import Steps, take_steps
from fractalbench.reference.training.warmup import warm_up
from fractalbench.reference.training.worker import Worker, clear_caches, open_mesh, set_threads, start_worker

# With its share of validation, that makes about a minute.
_TRAINING_S = 50
_FIRST_STEPS = 3


def _full_batches(worker: Worker) -> Iterator[Sequence[int]]:
    """In the order of a run. An epoch's last batch may be smaller, and its time would not compare."""
    for epoch in itertools.count(1):
        for samples in worker.training_plan(epoch):
            if len(samples) == worker.job.global_batch_size:
                yield samples


def _train(worker: Worker, wanted: int | None, progress: Progress) -> list[Steps]:
    """Unless a number is `wanted`, the first few steps show how much of an epoch fits in the time."""
    rate = schedule.learning_rate(worker.job.settings, 1)
    batches = _full_batches(worker)
    plan = list(itertools.islice(batches, wanted or max(_FIRST_STEPS, len(worker.training_plan(1)))))
    validation = worker.validation_plan()
    if wanted:
        return [take_steps(worker, plan, rate, progress, "steps", then=validation)]
    first = take_steps(worker, plan[:_FIRST_STEPS], rate, progress, "first steps", then=plan[_FIRST_STEPS:])
    # These seconds are the maximum over the ranks, so all come to the same count.
    rest = plan[_FIRST_STEPS : int(_TRAINING_S / statistics.median(first.seconds))]
    return [first, take_steps(worker, rest, rate, progress, "steps", then=validation)]


def _validate(worker: Worker, steps: int, progress: Progress) -> tuple[list[Sequence[int]], float]:
    """The same share of a validation as the steps are of an epoch. Returns its batches and its seconds."""
    whole = worker.validation_plan()
    plan = whole[: math.ceil(len(whole) * steps / len(worker.training_plan(1)))]
    with worker.mesh.stopwatch.span("validation"):
        worker.trainer.validate(progress.counting("validation", worker.loader.batches, plan))
    (seconds,) = worker.mesh.stopwatch.take()["validation"]
    return plan, seconds


def _processor(device: torch.device) -> str:
    found = machine.measure_host() | devices.measure_accelerator(device)
    return found.get("accelerator_model_name") or found["host_processor_model_name"]


def _on_all_ranks(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome | None:
    with open_mesh(job, rank, watchdog, progress) as mesh, start_worker(job, mesh) as worker:
        warm_up(worker, progress)
        devices.forget_peak_memory(mesh.device)
        cache_clear = clear_caches(worker)
        mesh.barrier()
        stretches = _train(worker, read_parameters(job)["steps"], progress)
        seconds = [step for stretch in stretches for step in stretch.seconds]
        validated, validation_s = _validate(worker, len(seconds), progress)
        times = stats.RankTimes(rank.index, worker.share.host, bytes_read=worker.loader.bytes_read)
        for stretch in stretches:
            times.add(stretch.spans)
        gathered = mesh.gather_object((times, devices.peak_memory(mesh.device)))
    if not gathered:
        return None

    losses = [loss for stretch in stretches for loss in stretch.losses]
    if not all(map(math.isfinite, losses)):
        return Outcome("failed", "the loss is not finite. Try a wider precision, and `harness doctor`")
    all_times, peaks = zip(*gathered, strict=True)
    measured = {
        "device": mesh.device.type,
        "precision": worker.precision,
        "processor": _processor(mesh.device),
        "step_seconds": seconds,
        "validation_batches": [len(samples) for samples in validated],
        "validation_s": validation_s,
        "peak_memory": {key: max(peak[key] for peak in peaks) for key in peaks[0]},
        "rank_times": stats.condense(all_times),
        "first_losses": losses[: rules.LOGGED_STEPS],
        "cache_clear": cache_clear,
    }
    return Outcome("success", f"timed {len(seconds)} steps", measured)


def _on_one_rank(job: Job, watchdog: Watchdog, parameters: dict[str, Any]) -> Outcome:
    """The job is that of a single rank, and `parameters` has the layout to which the rank belongs."""
    layout = Layout(parameters["replicas"], tuple(parameters["shards"]))
    settings = replace(job.settings, dc_num_shards=layout.shards)
    with cores.unpinned():
        device = devices.bind_device(settings.device, 0)
    cpus = cores.NodeShare.alone().cpus
    # A rank that computes on CPUs will have to share them with the others of its node.
    set_threads(max(1, cpus // parameters["ranks_per_node"]) if device.type == "cpu" else cpus, device)
    rehearsal = rehearse(settings, layout, device, watchdog, parameters["steps"])
    measured = {
        "device": device.type,
        "precision": rehearsal.precision,
        "processor": _processor(device),
        "rank": rehearsal.rank,
        "step_seconds": rehearsal.step_seconds,
        "validation_batches": [layout.replicas * settings.local_batch_size],
        "validation_s": rehearsal.validation_seconds,
        "peak_memory": rehearsal.peak_memory,
    }
    return Outcome("success", f"timed {len(rehearsal.step_seconds)} steps", measured)


def trial(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome | None:
    parameters = read_parameters(job)
    if "shards" in parameters:
        return _on_one_rank(job, watchdog, parameters)
    return _on_all_ranks(job, rank, watchdog, progress)
