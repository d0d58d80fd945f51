"""The `evaluate` job, for audits: replay a run's first steps, and score its final weights."""

import math

import torch

from fractalbench import rules
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.model import weights
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog
from fractalbench.reference.training import schedule
from fractalbench.reference.training.worker import open_mesh, start_worker


def _for_json(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None


def evaluate(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome:
    with open_mesh(job, rank, watchdog, progress) as mesh, start_worker(job, mesh) as worker:
        plan = worker.training_plan(1)[: rules.LOGGED_STEPS]
        shares = []
        for step, batch in enumerate(worker.loader.batches(plan), start=1):
            shares.append(worker.trainer.step(batch, schedule.learning_rate(job.settings, 1))[0])
            watchdog.step()
            progress.advance("replaying", step, len(plan))
        losses = mesh.sum(torch.stack(shares).double()).tolist()
        try:
            weights.load_weights(worker.trainer.model, job.weights)
        except InputError as error:
            return Outcome("failed", str(error))
        batches = progress.counting("validating", worker.loader.batches, worker.validation_plan())
        validation = worker.trainer.validate(batches)
    measured = {
        "dice": validation.dice,
        "validation_loss": _for_json(validation.loss),
        "first_losses": [_for_json(loss) for loss in losses],
    }
    return Outcome("success", f"Dice {validation.dice}", measured)
