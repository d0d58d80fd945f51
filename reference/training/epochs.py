"""The timed part of a run: epochs until the target, the cap, a loss that is not finite, or a stop request."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

import torch

from fractalbench import rules
from fractalbench.reference.runtime.log import RunLog
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.stop import StopRequest
from fractalbench.reference.training import schedule
from fractalbench.reference.training.checkpoints import Checkpoints
from fractalbench.reference.training.loader import Batch
from fractalbench.reference.training.state import Ending, RunState
from fractalbench.reference.training.stats import EpochStats, RankTimes, write_stats
from fractalbench.reference.training.trainer import Validation
from fractalbench.reference.training.worker import Worker

AUTO_CHECKPOINT_MS = 30 * 60 * 1000


def warm_up(worker: Worker, progress: Progress) -> None:
    def synthetic(plan: list[Sequence[int]]) -> Iterator[Batch]:
        for samples in {len(samples): samples for samples in plan}.values():
            for _ in range(worker.job.settings.warmup_batches):
                progress.advance("warming up")
                yield worker.loader.synthetic(samples)

    worker.trainer.warm_up(synthetic(worker.training_plan(1)), synthetic(worker.validation_plan()))


def _not_finite(what: str, loss: float) -> Ending:
    return Ending("failed", f"{what} is {loss}. Try a wider precision or a lower learning rate")


class Epochs:
    def __init__(
        self,
        worker: Worker,
        state: RunState,
        checkpoints: Checkpoints,
        log: RunLog,
        progress: Progress,
        stop: StopRequest,
    ) -> None:
        self._worker, self._settings, self._mesh = worker, worker.job.settings, worker.mesh
        self._state, self._checkpoints, self._log, self._progress = state, checkpoints, log, progress
        self._stop = stop
        worker.trainer.gradients.wants_to_stop = lambda: stop.requested
        rank, self._saved_ms = worker.mesh.rank, log.now_ms()
        same_ranks = len(state.rank_times) == len(worker.hosts)
        times = state.rank_times[rank] if same_ranks else RankTimes(rank, "")
        self._times = dataclasses.replace(times, host=worker.hosts[rank])

    def rank_times(self) -> list[RankTimes]:
        """Of all ranks, over all segments."""
        total = self._times.bytes_read + self._worker.loader.bytes_read
        return self._mesh.all_gather_object(dataclasses.replace(self._times, bytes_read=total))

    def run(self) -> Ending:
        ending = self._state.ending
        self._write_stats()
        while ending is None:
            ending = self._epoch()
        self._checkpoints.wait()
        return ending

    def _epoch(self) -> Ending | None:
        state, log, epoch = self._state, self._log, self._state.epoch
        began_ms = log.now_ms() - state.epoch_ms
        plan = self._worker.training_plan(epoch)
        log.start("epoch_start", epoch_num=epoch)
        stopping = self._train(plan)
        for step, loss in enumerate(state.losses, start=1):
            if not math.isfinite(loss):
                return _not_finite(f"the loss of step {step} in epoch {epoch}", loss)
        if stopping:
            state.epoch_ms = log.now_ms() - began_ms
            self._save(validation=None)
            return Ending("stopped", f"stopped after step {len(state.losses)} of epoch {epoch}")

        samples = sum(map(len, plan))
        loss_sum = sum(loss * len(batch) for loss, batch in zip(state.losses, plan, strict=True))
        if epoch == 1:
            log.event("first_losses", state.losses[: rules.LOGGED_STEPS])
        log.end("epoch_stop", epoch_num=epoch, samples=samples, steps=len(plan), loss=loss_sum / samples)

        validating_ms = log.now_ms()
        validation = self._validate()
        if not math.isfinite(validation.loss):
            return _not_finite(f"the validation loss of epoch {epoch}", validation.loss)
        self._close_epoch(plan, loss_sum, validation, began_ms, validating_ms)
        state.ending = self._verdict(epoch, validation)
        return self._rest(epoch, validation)

    def _train(self, plan: list[Sequence[int]]) -> bool:
        """Takes the epoch's remaining steps. Returns whether the ranks agreed to stop."""
        worker, mesh, state = self._worker, self._mesh, self._state
        rate, done = schedule.learning_rate(self._settings, state.epoch), len(state.losses)
        batches, shares, stopping = worker.loader.batches(plan[done:]), [], False
        mesh.stopwatch.take()
        while done < len(plan) and not stopping:
            with mesh.stopwatch.span("step"):
                with mesh.stopwatch.span("input"):
                    batch = next(batches)
                shares.append(worker.trainer.step(batch, rate))
            # Only now, since without a warm-up the first step is the one that compiles.
            mesh.watchdog.start_up_is_over()
            mesh.watchdog.step()
            done, stopping = done + 1, worker.trainer.gradients.stop_is_agreed()
            self._progress.advance(f"epoch {state.epoch}", done, len(plan))

        if shares:
            seconds = mesh.stopwatch.take()
            self._times.add(seconds)
            state.step_seconds += mesh.max(torch.tensor(seconds["step"], device=mesh.device)).tolist()
            losses, dice = mesh.sum(torch.stack(shares, dim=1).double()).tolist()
            state.losses += losses
            state.dice += dice
        return stopping

    def _validate(self) -> Validation:
        worker, epoch = self._worker, self._state.epoch
        self._log.start("eval_start", epoch_num=epoch)
        with self._mesh.stopwatch.span("validation"):
            plan = worker.validation_plan()
            validation = worker.trainer.validate(
                self._progress.counting(f"validation {epoch}", worker.loader.batches, plan)
            )
        if math.isfinite(validation.loss):
            self._log.event("eval_accuracy", validation.dice, epoch_num=epoch, loss=validation.loss)
            self._log.end("eval_stop", epoch_num=epoch, samples=len(worker.manifest.validation))
        return validation

    def _close_epoch(
        self,
        plan: list[Sequence[int]],
        loss_sum: float,
        validation: Validation,
        began_ms: int,
        validating_ms: int,
    ) -> None:
        state, samples, total_steps = self._state, sum(map(len, plan)), self._worker.trainer.steps_taken
        full = [
            time for time, batch in zip(state.step_seconds, plan, strict=True) if len(batch) == len(plan[0])
        ]
        row = EpochStats(
            epoch=state.epoch,
            epoch_loss=loss_sum,
            overall_loss=loss_sum / samples,
            val_loss_epoch=validation.loss * len(self._worker.manifest.validation),
            val_loss_avg=validation.loss,
            train_dice=sum(state.dice) / samples,
            val_dice=validation.dice,
            epoch_duration=(self._log.now_ms() - began_ms) / 1000,
            optimizer_steps=total_steps - (state.rows[-1].total_optimizer_steps if state.rows else 0),
            total_optimizer_steps=total_steps,
            learning_rate=schedule.learning_rate(self._settings, state.epoch),
            step_time=statistics.median(full),
            validation_duration=(self._log.now_ms() - validating_ms) / 1000,
        )
        state.rows.append(row)
        state.full_step_seconds += full
        state.epoch, state.epoch_ms = row.epoch + 1, 0
        state.losses, state.dice, state.step_seconds = [], [], []
        self._write_stats()
        self._progress.note(
            f"epoch {row.epoch}: loss {row.overall_loss:.4f}, Dice {row.val_dice:.4f}, "
            f"{row.epoch_duration:.1f} s"
        )

    def _verdict(self, epoch: int, validation: Validation) -> Ending | None:
        target = self._settings.target_dice
        if validation.dice >= target:
            return Ending("success", f"reached Dice {target} in epoch {epoch}")
        if epoch == self._settings.epochs:
            return Ending("failed", f"missed Dice {target} within the cap of {epoch} epoch(s)")
        return None

    def _rest(self, epoch: int, validation: Validation) -> Ending | None:
        """Between epochs: save if it is time, and stop if any rank was asked to."""
        interval, ending = self._settings.checkpoint_interval, self._state.ending
        overdue = self._log.now_ms() - self._saved_ms >= AUTO_CHECKPOINT_MS
        votes = torch.tensor([self._stop.requested, overdue], dtype=torch.int32, device=self._mesh.device)
        stopping, overdue = self._mesh.max(votes).tolist()
        if stopping and not ending:
            self._save(validation)
            return Ending("stopped", f"stopped after epoch {epoch}")
        if interval != -1 and (ending or (overdue if interval == "auto" else epoch % interval == 0)):
            self._save(validation)
        self._checkpoints.wait(block=False)
        return ending

    def _save(self, validation: Validation | None) -> None:
        state, is_best = self._state, False
        if validation and (state.best_loss is None or validation.loss < state.best_loss):
            state.best_loss, is_best = validation.loss, True
        state.rank_times = self.rank_times()
        # The log must never know less than a checkpoint does.
        self._log.event("checkpoint", state.position)
        self._log.sync()
        with self._mesh.stopwatch.span("checkpoint"):
            self._checkpoints.save(state, is_best=is_best)
        self._saved_ms = self._log.now_ms()

    def _write_stats(self) -> None:
        if self._mesh.rank == 0:
            write_stats(self._worker.job.stats, self._state.rows)
