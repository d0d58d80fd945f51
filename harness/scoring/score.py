"""The arithmetic of a score. A failed run is an infinite time."""

import math
import statistics
from collections.abc import Sequence

from fractalbench.harness.scoring import student


def trimmed_mean(values: Sequence[float]) -> float | None:
    """Without the lowest and the highest; None if a failure is among the rest."""
    mean = statistics.fmean(sorted(values)[1:-1])
    return mean if math.isfinite(mean) else None


def fom(seconds: float) -> float:
    return 1e6 / seconds


def half_width(times: Sequence[float]) -> float:
    """Of the 95% confidence interval of five times' trimmed mean, after Tukey and McLaughlin."""
    kept = sorted(times)[1:-1]
    winsorised = [kept[0], *kept, kept[-1]]
    error = statistics.stdev(winsorised) / (len(kept) / len(times) * math.sqrt(len(times)))
    return student.quantile(0.975, len(kept) - 1) * error
