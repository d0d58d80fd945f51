"""The timed part of a run: epochs until the target, the cap or a loss that is not finite."""

import itertools
import math
import socket
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fractalbench.reference.datagen.manifest import Manifest
from fractalbench.reference.job import Job
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.progress import Progress
from fractalbench.reference.training import schedule
from fractalbench.reference.training.loader import Batch, Loader
from fractalbench.reference.training.log import RunLog
from fractalbench.reference.training.stats import EpochStats, RankTimes, write_stats
from fractalbench.reference.training.trainer import Trainer

LOGGED_STEPS = 8


@dataclass(frozen=True)
class Ending:
    success: bool
    message: str


@dataclass(frozen=True)
class _Pass:
    """An epoch's training, over all ranks."""

    losses: list[float]
    loss_sum: float
    dice_sum: float
    step_time: float


class Epochs:
    def __init__(
        self,
        job: Job,
        manifest: Manifest,
        mesh: Mesh,
        trainer: Trainer,
        loader: Loader,
        log: RunLog,
        progress: Progress,
    ) -> None:
        self._job, self._settings, self._manifest, self._mesh = job, job.settings, manifest, mesh
        self._trainer, self._loader, self._log, self._progress = trainer, loader, log, progress
        self.global_batch = job.settings.local_batch_size * mesh.layout.replicas
        self.rows: list[EpochStats] = []
        self.step_times: list[float] = []
        self.times = RankTimes(mesh.rank, socket.gethostname())

    def warm_up(self) -> None:
        def synthetic(samples: Sequence[int]) -> Iterator[Batch]:
            shapes = {len(batch): batch for batch in schedule.global_batches(samples, self.global_batch)}
            for batch in shapes.values():
                for _ in range(self._settings.warmup_batches):
                    self._progress.advance("warming up")
                    yield self._loader.synthetic(batch)

        self._trainer.warm_up(synthetic(self._manifest.training), synthetic(self._manifest.validation))

    def run(self) -> Ending:
        settings, log = self._settings, self._log
        for epoch in itertools.count(1):
            began_ms, steps_before = log.now_ms(), self._trainer.steps_taken
            log.start("epoch_start", epoch_num=epoch)
            trained = self._train(epoch)
            for step, loss in enumerate(trained.losses, start=1):
                if not math.isfinite(loss):
                    return _not_finite(f"the loss of step {step} in epoch {epoch}", loss)
            if epoch == 1:
                log.event("first_losses", trained.losses[:LOGGED_STEPS])
            samples, steps = len(self._manifest.training), self._trainer.steps_taken - steps_before
            log.end(
                "epoch_stop", epoch_num=epoch, samples=samples, steps=len(trained.losses), optimizer_steps=steps
            )

            validating_ms = log.now_ms()
            log.start("eval_start", epoch_num=epoch)
            validation = self._trainer.validate(self._validation_batches(epoch))
            if not math.isfinite(validation.loss):
                return _not_finite(f"the validation loss of epoch {epoch}", validation.loss)
            log.event("eval_accuracy", validation.dice, epoch_num=epoch, loss=validation.loss)
            log.end("eval_stop", epoch_num=epoch, samples=len(self._manifest.validation))

            self._record(
                EpochStats(
                    epoch=epoch,
                    epoch_loss=trained.loss_sum,
                    overall_loss=trained.loss_sum / samples,
                    val_loss_epoch=validation.loss * len(self._manifest.validation),
                    val_loss_avg=validation.loss,
                    train_dice=trained.dice_sum / samples,
                    val_dice=validation.dice,
                    epoch_duration=(log.now_ms() - began_ms) / 1000,
                    optimizer_steps=steps,
                    total_optimizer_steps=steps_before + steps,
                    learning_rate=schedule.learning_rate(settings, epoch),
                    step_time=trained.step_time,
                    validation_duration=(log.now_ms() - validating_ms) / 1000,
                )
            )
            if validation.dice >= settings.target_dice:
                return Ending(True, f"reached Dice {settings.target_dice} in epoch {epoch}")
            if epoch == settings.epochs:
                break
        return Ending(False, f"missed Dice {settings.target_dice} within the cap of {settings.epochs} epochs")

    def _train(self, epoch: int) -> _Pass:
        mesh, rate = self._mesh, schedule.learning_rate(self._settings, epoch)
        order = schedule.epoch_order(self._settings.training_seed, epoch, self._manifest.training)
        plan = schedule.global_batches(order, self.global_batch)
        batches, shares = self._loader.batches(plan), []
        mesh.stopwatch.take()
        for step in range(1, len(plan) + 1):
            with mesh.stopwatch.span("step"):
                with mesh.stopwatch.span("input"):
                    batch = next(batches)
                shares.append(self._trainer.step(batch, rate))
            # Only now, since without a warm-up the first step is the one that compiles.
            mesh.watchdog.start_up_is_over()
            mesh.watchdog.step()
            self._progress.advance(f"epoch {epoch}", step, len(plan))

        seconds = mesh.stopwatch.take()
        waited, talked = sum(seconds["input"]), sum(seconds["communication"])
        self.times.input_s += waited
        self.times.communication_s += talked
        self.times.compute_s += sum(seconds["step"]) - waited - talked
        slowest = mesh.max(torch.tensor(seconds["step"], device=mesh.device)).tolist()
        full = [time for time, samples in zip(slowest, plan, strict=True) if len(samples) == len(plan[0])]
        self.step_times += full

        losses, dice = mesh.sum(torch.stack(shares, dim=1).double()).tolist()
        loss_sum = sum(loss * len(samples) for loss, samples in zip(losses, plan, strict=True))
        return _Pass(losses, loss_sum, sum(dice), statistics.median(full))

    def _validation_batches(self, epoch: int) -> Iterator[Batch]:
        plan = schedule.global_batches(self._manifest.validation, self.global_batch)
        for step, batch in enumerate(self._loader.batches(plan), start=1):
            yield batch
            self._progress.advance(f"validation {epoch}", step, len(plan))

    def _record(self, row: EpochStats) -> None:
        self.rows.append(row)
        if self._mesh.rank == 0:
            write_stats(self._job.stats, self.rows)
        self._progress.note(
            f"epoch {row.epoch}: loss {row.overall_loss:.4f}, Dice {row.val_dice:.4f}, "
            f"{row.epoch_duration:.1f} s"
        )


def _not_finite(what: str, loss: float) -> Ending:
    return Ending(False, f"{what} is {loss}. Try a wider precision or a lower learning rate")
