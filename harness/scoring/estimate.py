"""A positive quantity with its 95% confidence interval, and the little arithmetic that those need."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fractalbench import rules
from fractalbench.harness.scoring import score, student
from fractalbench.harness.terminal.text import change, figure

# The trimmed mean of five normal values lies within this many standard errors of the truth 95% of the time,
# by simulation. Student's 4.30, which the FOM's own interval keeps, is an approximation that gives 92.7%.
STANDARD_ERRORS = 5.38


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    """0 if the runs set no lower bound."""
    high: float
    """Infinite if they set no upper bound."""

    @classmethod
    def around(cls, value: float, margin: float) -> Self:
        return cls(value, max(0.0, value - margin), value + margin)

    @classmethod
    def of_runs(cls, values: Sequence[float]) -> Self:
        """From one value for each run. At most one is infinite, for a failed run.

        Five are trimmed as the score is. Fewer are too few to trim, and give their plain mean.
        """
        if len(values) == rules.RUNS:
            middle = statistics.fmean(sorted(values)[1:-1])
            return cls.around(middle, STANDARD_ERRORS * score.standard_error(values))
        finite = [value for value in values if math.isfinite(value)]
        if len(finite) == 1:
            return cls.around(finite[0], math.inf)
        standard_error = statistics.stdev(finite) / math.sqrt(len(finite))
        margin = student.quantile(0.975, len(finite) - 1) * standard_error
        # Rounded, since versions of SciPy differ in the last digits and a summary must match anywhere.
        return cls.around(statistics.fmean(finite), round(margin, 6))

    def as_fom(self) -> "Estimate":
        """Of a time in seconds."""
        return Estimate(score.fom(self.value), score.fom(self.high), score.fom(self.low))

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio of two independent estimates.

        On a logarithmic scale a ratio is a difference, so the two margins add in quadrature. With five runs
        on each side that errs on the wide side.
        """
        down = math.hypot(_log_ratio(self.value, self.low), _log_ratio(other.high, other.value))
        up = math.hypot(_log_ratio(self.high, self.value), _log_ratio(other.value, other.low))
        ratio = self.value / other.value
        return Estimate(ratio, ratio * math.exp(-down), ratio * math.exp(up))

    def covers(self, value: float) -> bool:
        return self.low <= value <= self.high

    def overlaps(self, other: "Estimate") -> bool:
        return max(self.low, other.low) <= min(self.high, other.high)

    @property
    def interval(self) -> list[float | None]:
        """As JSON holds it, where an unbounded end is null."""
        return [self.low, self.high if math.isfinite(self.high) else None]

    def as_json(self) -> dict[str, object]:
        return {"value": self.value, "interval": self.interval}


def _log_ratio(larger: float, smaller: float) -> float:
    return math.log(larger / smaller) if smaller > 0 else math.inf


def describe_interval(estimate: Estimate) -> str:
    high = figure(estimate.high) if math.isfinite(estimate.high) else "unbounded"
    return f"95% interval {figure(estimate.low) if estimate.low else 0} to {high}"


def describe_change(ratio: Estimate) -> str:
    """Such as +2.0% (95% interval +1.1% to +2.9%)."""
    high = change(ratio.high) if math.isfinite(ratio.high) else "unbounded"
    return f"{change(ratio.value)} (95% interval {change(ratio.low)} to {high})"
