"""The score of five runs, and the figures that stand beside it."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fractalbench.harness.scoring import score
from fractalbench.harness.scoring.convergence import Convergence, ConvergencePoint
from fractalbench.harness.scoring.estimate import Estimate
from fractalbench.harness.scoring.run_summary import RunSummary

_SCORE_KEYS = (
    *("epochs", "measured_time_s", "time_to_train_s", "fom", "fom_interval", "spread", "energy_j"),
    *("epoch_time_s", "epoch_time_interval", "first_epoch_time_s"),
)
NO_SCORE: Mapping[str, Any] = {"convergence": "not compared"} | dict.fromkeys(_SCORE_KEYS)
"""What a summary holds in place of a score."""


def has_later_epochs(runs: Sequence[RunSummary]) -> bool:
    return any(run.succeeded and run.epoch_time_s for run in runs)


def _epoch_time(runs: Sequence[RunSummary]) -> Estimate:
    """Of the later epochs. If every run ended after its first, that is all there is to time."""
    if has_later_epochs(runs):
        timed = [run for run in runs if run.epoch_time_s or not run.succeeded]
        return Estimate.of_runs([run.or_slowest(run.epoch_time_s) for run in timed])
    return Estimate.of_runs([run.or_slowest(run.first_epoch_time_s) for run in runs])


@dataclass(frozen=True)
class Score:
    convergence: str
    epochs: float
    measured_time_s: float
    time_to_train_s: float
    """The measured time, scaled up for a submitter's own code that needed fewer epochs than the reference."""
    fom: Estimate
    spread: float
    energy_j: float | None
    epoch_time: Estimate
    first_epoch_time_s: float

    @classmethod
    def of(
        cls, runs: Sequence[RunSummary], point: ConvergencePoint | None, is_reference: bool
    ) -> Self | None:
        """None if more than one run failed."""
        times = [run.or_slowest(run.time_to_train_s) for run in runs]
        measured = score.trimmed_mean(times)
        epochs = score.trimmed_mean([run.or_slowest(run.epochs) for run in runs])
        if measured is None or epochs is None:
            return None

        convergence = Convergence.of(epochs, point, is_reference)
        factor = convergence.factor
        time = Estimate.around(measured * factor, score.half_width(times) * factor)
        finished = [run.time_to_train_s for run in runs if run.succeeded]
        energies = [runs[number].energy_j for number in score.fastest_first(times)[1:-1]]
        first_epoch = Estimate.of_runs([run.or_slowest(run.first_epoch_time_s) for run in runs])
        return cls(
            convergence=convergence.verdict,
            epochs=epochs,
            measured_time_s=measured,
            time_to_train_s=time.value,
            fom=time.as_fom(),
            spread=(max(finished) - min(finished)) / measured,
            energy_j=None if None in energies else statistics.fmean(filter(None, energies)) * factor,
            epoch_time=_epoch_time(runs),
            first_epoch_time_s=first_epoch.value,
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "convergence": self.convergence,
            "epochs": self.epochs,
            "measured_time_s": self.measured_time_s,
            "time_to_train_s": self.time_to_train_s,
            "fom": self.fom.value,
            "fom_interval": self.fom.interval,
            "spread": self.spread,
            "energy_j": self.energy_j,
            "epoch_time_s": self.epoch_time.value,
            "epoch_time_interval": self.epoch_time.interval,
            "first_epoch_time_s": self.first_epoch_time_s,
        }
