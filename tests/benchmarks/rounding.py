"""How far honest runs in each precision are from the fp32 run that an audit compares them with."""

import torch

from benchmarks.timing import row
from fractalbench import rules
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


def _dice_in_fp32(job):
    mesh = workload.lone_mesh(job.settings.device)
    devices.configure_kernels(job.settings, "fp32", mesh.device)
    with workload.trainer_for(job, mesh) as (trainer, loader):
        weights.load_weights(trainer.model, job.weights)
        plan = schedule.global_batches(loader._manifest.validation, job.global_batch_size)
        return trainer.validate(loader.batches(plan)).dice


def main(folder, problem="tiny", precisions=("fp32", "tf32", "fp16", "bf16")):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seeds = [rules.issued_seed(problem, run) for run in range(SEEDS)]
    exact = {seed: _train(folder, problem, seed, "cpu", "fp32") for seed in seeds}
    for precision in precisions if device == "cuda" else ("bf16",):
        found = []
        for seed, (_, losses, rows) in exact.items():
            job, own_losses, own_rows = _train(folder, problem, seed, device, precision)
            steps = [abs(own / loss - 1) for own, loss in zip(own_losses, losses, strict=True)]
            epochs = [
                abs(float(own[key]) / float(other[key]) - 1)
                for own, other in zip(own_rows[:3], rows, strict=False)
                for key in ("overall_loss", "val_loss_avg")
            ]
            flips = 360 * abs(_dice_in_fp32(job) - float(own_rows[-1]["val_dice"]))
            found.append((flips, steps[0], max(steps[1:]), max(epochs), abs(len(own_rows) - len(rows))))
        text = "{:.2f} flips, first loss {:.1e}, later losses {:.1e}, epoch losses {:.1e}, {} epochs"
        row(f"{problem}, {precision} on {device}, worst of {SEEDS} seeds", text.format(*map(max, *found)))
