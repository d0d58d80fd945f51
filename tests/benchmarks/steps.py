"""A training step against the plain-PyTorch example, and MONAI's U-Net and loss at the same widths."""

import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial

import torch

from benchmarks.timing import medians, row
from fractalbench.reference.manifest import Manifest
from fractalbench.reference.model.objective import class_weights
from fractalbench.reference.runtime import allocator
from fractalbench.reference.runtime import device as devices
from support import oracle, product, workload

EXAMPLE = product.ROOT / "docs/examples/plain_pytorch/train.py"
# The problem, the batch, and how many times as fast as the plain example a step should be.
CASES = (("tiny", 1, 2.5), ("tiny", 4, 1.3), ("small", 1, 2.5), ("small", 2, 1.5))


def _monai(settings, weights):
    from monai.losses import DiceCELoss
    from monai.networks.nets import DynUNet

    widths = [settings.unet_base_width << level for level in range(settings.levels + 1)]
    halvings = [2] * settings.levels
    norm = ("group", {"num_groups": settings.group_norm_groups})
    model = DynUNet(
        3, 3, settings.classes, [3] * len(widths), [1, *halvings], halvings, widths, None, norm, "relu"
    )
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    loss.cross_entropy.weight = weights
    return model, lambda logits, masks: loss(logits, masks[:, None])


def _plain(settings, weights):
    example = runpy.run_path(str(EXAMPLE))
    return example["UNet"](asdict(settings)), partial(example["loss_of"], weights=weights)


def _baseline_step(make, job, device, compiled):
    weights = torch.tensor(class_weights(Manifest.read(job.data)), device=device)
    model, loss_of = make(job.settings, weights)
    optimizer = torch.optim.Adam(model.to(device).parameters(), job.settings.starting_learning_rate)
    images, masks = oracle.volumes(job.dataset, range(job.global_batch_size))
    images = images.float().contiguous().to(device)
    masks = masks.to(device)

    def forward():
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            logits = model(images)
        return loss_of(logits.float(), masks)

    forward = torch.compile(forward) if compiled else forward

    def step():
        optimizer.zero_grad()
        forward().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    return step


def _reference_step(job, mesh, precision, compiled):
    job = workload.changed(job, torch_compile=compiled)
    with workload.trainer_for(job, mesh, precision) as (trainer, loader):
        (batch,) = loader.batches([range(job.global_batch_size)])
    return partial(trainer.step, batch, job.settings.starting_learning_rate)


_jobs = {}


@cache
def _prepare(rival, key, device):
    job = _jobs[key]
    kind, *options = rival.split(", ")
    mesh = workload.lone_mesh(device)
    precision = devices.choose_precision("auto", mesh.device)
    devices.configure_kernels(job.settings, precision, mesh.device)
    if "keeping memory" in options:
        allocator.keep_freed_memory()
    if kind == "reference":
        return _reference_step(job, mesh, precision, "compiled" in options), mesh
    make = {"plain": _plain, "MONAI": _monai}[kind]
    return _baseline_step(make, job, mesh.device, "compiled" in options), mesh


def _take_steps(rival, job, device, steps):
    """Runs in the rival's own process."""
    _jobs[repr(job)] = job
    step, mesh = _prepare(rival, repr(job), device)
    for _ in range(steps):
        step()
    mesh.barrier()
    mesh.stopwatch.take()


def step_times(jobs, device, rivals, steps, rounds):
    """For each job, the seconds of each rival's step.

    A rival is "reference", "plain" or "MONAI", perhaps with ", compiled" or ", keeping memory". Each has a
    process of its own, since the reference tunes the allocator of its process.
    """
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {rival: stack.enter_context(ProcessPoolExecutor(1, context)) for rival in rivals}

        def turn(rival, job):
            processes[rival].submit(_take_steps, rival, job, device, steps).result()

        for job in jobs:
            seconds = medians({rival: partial(turn, rival, job) for rival in rivals}, rounds)
            yield {rival: total / steps for rival, total in seconds.items()}


def main(folder):
    few = {"n_instances_used_per_fractal": 6}
    jobs = [
        workload.with_data(workload.make_job(folder, folder, problem, local_batch_size=batch, **few))
        for problem, batch, _ in CASES
    ]
    rivals = ("reference", "plain", "plain, keeping memory", "MONAI")
    times = step_times(jobs, "cpu", rivals, steps=3, rounds=7)
    for (problem, batch, target), seconds in zip(CASES, times, strict=True):
        ours = seconds.pop("reference")
        ratios = "; ".join(f"{theirs / ours:.2f}x {rival}" for rival, theirs in seconds.items())
        row(f"CPU step, {problem}, batch {batch}", f"{1000 * ours:.0f} ms: {ratios}", f"{target}x")
