"""One run's figures, as a summary lists them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fractalbench.harness.results.run import Run
from fractalbench.harness.scoring.epoch_times import epoch_times


@dataclass(frozen=True)
class RunSummary:
    seed: int
    status: str
    epochs: int
    dice: float | None
    time_to_train_s: float
    energy_j: float | None
    segments: int
    first_epoch_time_s: float | None
    epoch_time_s: float | None
    """The mean of its later epochs; None if it had only one."""
    step_time_s: float | None
    rank_times: Mapping[str, Any] | None
    """As in the log."""

    @classmethod
    def of(cls, run: Run, energy_j: float | None) -> Self:
        times = epoch_times(run)
        rank_times = run.measured.rank_times
        return cls(
            seed=run.stated.seed,
            status="success" if run.succeeded else "failed",
            epochs=run.epochs,
            dice=run.dice,
            time_to_train_s=run.timeline.seconds,
            energy_j=energy_j,
            segments=len(run.timeline.segments),
            first_epoch_time_s=times.first_s if times else None,
            epoch_time_s=times.later_s if times else None,
            step_time_s=run.measured.step_time_s,
            rank_times=rank_times.as_logged if rank_times else None,
        )

    @property
    def succeeded(self) -> bool:
        return self.status == "success"

    @property
    def outside_epochs_s(self) -> float:
        """Time on the clock that belongs to no epoch: interruptions, and all after the last validation."""
        in_epochs = (self.first_epoch_time_s or 0) + (self.epochs - 1) * (self.epoch_time_s or 0)
        return max(0.0, self.time_to_train_s - in_epochs)

    def or_slowest(self, value: float | None) -> float:
        """One of this run's figures, as a trimmed mean takes it: a failed run counts as the slowest."""
        return value if self.succeeded and value is not None else math.inf
