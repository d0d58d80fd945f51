"""How far honest runs in each precision are from the fp32 run that an audit compares them with."""

import torch

from benchmarks.timing import row
from fractalbench import rules
from fractalbench.reference.manifest import Manifest
from fractalbench.reference.model import weights
from fractalbench.reference.runtime import device as devices
from fractalbench.reference.training import schedule
from support import workload
from support.product import logged, statistics

SEEDS = 5


def _train(folder, problem, seed, device, precision):
    place = folder / f"{problem}-{seed}-{device}-{precision}"
    job = workload.make_job(place, folder, problem, training_seed=seed, device=device, precision=precision)
    workload.train(job)
    return job, logged(job.log, "first_losses")[0], statistics(place)


def _validate_in_fp32(job):
    mesh = workload.lone_mesh(job.settings.device)
    devices.configure_kernels(job.settings, "fp32", mesh.device)
    with workload.trainer_for(job, mesh) as (trainer, loader):
        weights.load_weights(trainer.model, job.weights)
        plan = schedule.global_batches(Manifest.read(job.data).validation, job.global_batch_size)
        return trainer.validate(loader.batches(plan))


def _differences(own, exact):
    job, own_losses, own_rows = own
    _, losses, rows = exact
    steps = [abs(ours / theirs - 1) for ours, theirs in zip(own_losses, losses, strict=True)]
    epochs = list(zip(own_rows[:3], rows, strict=False))
    validation = _validate_in_fp32(job)
    return {
        "flips": 360 * abs(validation.dice - float(own_rows[-1]["val_dice"])),
        "validation loss": abs(float(own_rows[-1]["val_loss_avg"]) / validation.loss - 1),
        "first loss": steps[0],
        "later losses": max(steps[1:]),
        "epoch losses": max(
            abs(float(ours[key]) / float(theirs[key]) - 1)
            for ours, theirs in epochs
            for key in ("overall_loss", "val_loss_avg")
        ),
        "epoch Dice": max(
            abs(float(ours["val_dice"]) - float(theirs["val_dice"])) for ours, theirs in epochs
        ),
        "epochs": abs(len(own_rows) - len(rows)),
    }


def main(folder, problem="tiny", precisions=("fp32", "tf32", "fp16", "bf16")):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seeds = [rules.issued_seed(problem, run) for run in range(SEEDS)]
    exact = {seed: _train(folder, problem, seed, "cpu", "fp32") for seed in seeds}
    for precision in precisions if device == "cuda" else ("bf16",):
        found = [
            _differences(_train(folder, problem, seed, device, precision), exact[seed]) for seed in seeds
        ]
        text = ", ".join(f"{name} {max(one[name] for one in found):.2g}" for name in found[0])
        row(f"{problem}, {precision} on {device}, worst of {SEEDS} seeds", text)
