"""What a run measures: a row for each epoch, and where each rank's time went."""

import csv
import io
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path

from fractalbench.reference.runtime import atomic

FORMAT_VERSION = 1
_SLOWEST_RANKS = 10


@dataclass(frozen=True)
class EpochStats:
    """The columns of train_stats.csv; docs/formats.md describes them."""

    epoch: int
    epoch_loss: float
    overall_loss: float
    val_loss_epoch: float
    val_loss_avg: float
    train_dice: float
    val_dice: float
    epoch_duration: float
    optimizer_steps: int
    total_optimizer_steps: int
    learning_rate: float
    step_time: float
    validation_duration: float
    format_version: int = FORMAT_VERSION


def write_stats(path: Path, rows: Sequence[EpochStats]) -> None:
    text = io.StringIO()
    header = [field.name for field in fields(EpochStats)]
    csv.writer(text, lineterminator="\n").writerows([header, *map(astuple, rows)])
    atomic.write_bytes(path, text.getvalue().encode())


@dataclass
class RankTimes:
    """Seconds within training steps, and the bytes that the rank has read."""

    rank: int
    host: str
    input_s: float = 0.0
    compute_s: float = 0.0
    communication_s: float = 0.0
    bytes_read: int = 0

    def add(self, spans: Mapping[str, list[float]]) -> None:
        waited, talked = sum(spans["input"]), sum(spans["communication"])
        self.input_s += waited
        self.communication_s += talked
        self.compute_s += sum(spans["step"]) - waited - talked


def _five_numbers(values: list[float]) -> list[float]:
    quartiles = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    return [min(values), *quartiles, max(values)]


def condense(ranks: Sequence[RankTimes]) -> dict[str, object]:
    """Small at any rank count. Fast ranks wait for slow ones in communication, so that does not count."""
    slowest = sorted(ranks, key=lambda times: -(times.input_s + times.compute_s))
    return {
        "quantiles": {
            name: _five_numbers([getattr(times, name) for times in ranks])
            for name in ("input_s", "compute_s", "communication_s")
        },
        "slowest": [asdict(times) for times in slowest[:_SLOWEST_RANKS]],
    }
