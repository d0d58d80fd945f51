"""The gates of acceptance testing. Each is a pure function of summaries and a limit."""

from dataclasses import dataclass
from typing import Any

from fractalbench.harness.scoring import convergence
from fractalbench.harness.scoring.comparison import Comparison
from fractalbench.harness.scoring.equal_epochs import EqualEpochs, at_epochs
from fractalbench.harness.scoring.estimate import Estimate, describe_change, describe_interval
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.terminal.text import change, figure


@dataclass(frozen=True, kw_only=True)
class Gate:
    flag: str
    """Without its dashes."""
    value: float
    interval: list[float | None] | None = None
    """None for a single measurement."""
    limit: float
    reference: float
    """What the difference is counted from: the baseline's figure, or else the limit."""
    epochs: float | None = None
    """If the FOM was judged at equal epochs."""
    within_noise: bool = False
    """Whether measuring again could well give the other verdict."""
    figures: str
    shortfall: str | None
    """The message of the finding; None on a pass."""

    @property
    def passed(self) -> bool:
        return self.shortfall is None

    def __str__(self) -> str:
        noise = ". This verdict is within the noise" if self.within_noise else ""
        return f"{'passed' if self.passed else 'FAILED'}: {self.figures}{noise}"

    def as_json(self) -> dict[str, Any]:
        return {
            "gate": self.flag,
            "passed": self.passed,
            "value": self.value,
            "interval": self.interval,
            "limit": self.limit,
            "reference": self.reference,
            "difference": self.value / self.reference - 1,
            "equal_epochs": self.epochs,
            "within_noise": self.within_noise,
        }


def _fom(summary: Summary, epochs: float | None) -> Estimate:
    return EqualEpochs.of(summary, epochs).fom if epochs else summary.scored.fom


def _named(fom: Estimate, epochs: float | None) -> str:
    return f"FOM {figure(fom.value)} {at_epochs(epochs)}" if epochs else f"FOM {figure(fom.value)}"


def _without_a_baseline(summary: Summary) -> str:
    """A bare number has no speed and no epochs, so this states the facts and names no cause."""
    score = summary.scored
    point = convergence.point_for(summary.problem, summary.layout.global_batch_size)
    usual = f", where the reference needs {point.mean:.2f}" if point and summary.division == "closed" else ""
    return (
        f"An epoch took {figure(score.epoch_time.value)} s, and the runs needed {score.epochs:.2f}{usual}. "
        "With --baseline, this would say whether speed or epochs moved"
    )


def minimum_fom(summary: Summary, floor: float, epochs: float | None) -> Gate:
    fom = _fom(summary, epochs)
    shortfall = None
    if fom.value < floor:
        shortfall = f"{_named(fom, epochs)} is below {figure(floor)}. {_without_a_baseline(summary)}"
    return Gate(
        flag="min-fom",
        value=fom.value,
        interval=fom.interval,
        limit=floor,
        reference=floor,
        epochs=epochs,
        within_noise=fom.covers(floor),
        figures=(
            f"{_named(fom, epochs)} ({describe_interval(fom)}) is {change(fom.value / floor)} on the minimum "
            f"of {figure(floor)}"
        ),
        shortfall=shortfall,
    )


def _epochs_decided(comparison: Comparison, least_ratio: float) -> bool:
    """Whether luck turned the verdict. The FOM's interval misses that if the middle runs agree."""
    equal = comparison.equal_epochs_fom
    if equal is None or not comparison.epochs.covers(1):
        return False
    return (equal.value < least_ratio) != (comparison.fom.value < least_ratio)


def near_baseline(comparison: Comparison, tolerance: float, epochs: float | None) -> Gate:
    """`tolerance` is in per cent of the baseline's FOM."""
    fom = _fom(comparison.result, epochs)
    theirs = _fom(comparison.baseline, epochs)
    ratio = fom.over(theirs)
    least_ratio = 1 - tolerance / 100
    limit = theirs.value * least_ratio
    shortfall = None
    if fom.value < limit:
        shortfall = (
            f"{_named(fom, epochs)} is {1 - ratio.value:.1%} below the baseline's, and {tolerance:g}% is "
            f"allowed. {comparison.cause(at_equal_epochs=bool(epochs))}"
        )
    return Gate(
        flag="baseline",
        value=fom.value,
        interval=fom.interval,
        limit=limit,
        reference=theirs.value,
        epochs=epochs,
        within_noise=ratio.covers(least_ratio) or (not epochs and _epochs_decided(comparison, least_ratio)),
        figures=(
            f"{_named(fom, epochs)} is {describe_change(ratio)} on the baseline's {figure(theirs.value)}, "
            f"and -{tolerance:g}% is allowed; {comparison.factors}"
        ),
        shortfall=shortfall,
    )


def maximum_epoch_time(summary: Summary, ceiling: float) -> Gate:
    time = summary.scored.epoch_time
    takes = f"{'an' if summary.has_later_epochs else 'the first and only'} epoch takes {figure(time.value)} s"
    return Gate(
        flag="max-epoch-time",
        value=time.value,
        interval=time.interval,
        limit=ceiling,
        reference=ceiling,
        within_noise=time.covers(ceiling),
        figures=(
            f"{takes} ({describe_interval(time)}), {change(time.value / ceiling)} on the maximum of "
            f"{ceiling:g} s"
        ),
        shortfall=f"{takes}, and {ceiling:g} s is allowed" if time.value > ceiling else None,
    )
