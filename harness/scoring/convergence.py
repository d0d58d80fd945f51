"""Reference convergence points: how few epochs are too few to be the same computation."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fractalbench import rules
from fractalbench.harness.scoring import student

LEAST_RUNS = 10
_LEAST_DEVIATION = 0.5


@dataclass(frozen=True)
class Point:
    mean: float
    deviation: float
    kept_runs: int

    @classmethod
    def of(cls, epochs: Sequence[int]) -> Self:
        kept = sorted(epochs)[1:-1]
        return cls(statistics.fmean(kept), max(_LEAST_DEVIATION, statistics.pstdev(epochs)), len(kept))

    @property
    def limit(self) -> float:
        theirs = rules.RUNS - 2
        t = student.quantile(0.95, self.kept_runs + theirs - 2)
        return self.mean - t * self.deviation * math.sqrt(1 / self.kept_runs + 1 / theirs)


def lower_hull(points: Mapping[int, Point]) -> list[int]:
    """The batch sizes whose means lie on the lower convex hull."""
    hull: list[int] = []
    for batch in sorted(points):
        while len(hull) > 1:
            left, middle = hull[-2:]
            rise, whole_rise = points[middle].mean - points[left].mean, points[batch].mean - points[left].mean
            if rise * (batch - left) <= whole_rise * (middle - left):
                break
            hull.pop()
        hull.append(batch)
    return hull


def interpolate(points: Mapping[int, Point], batch: int) -> Point | None:
    """None outside the measured batch sizes."""
    hull = lower_hull(points)
    if batch in hull:
        return points[batch]
    for left, right in itertools.pairwise(hull):
        if left < batch < right:
            low, high, along = points[left], points[right], (batch - left) / (right - left)
            return Point(
                low.mean + along * (high.mean - low.mean),
                low.deviation + along * (high.deviation - low.deviation),
                min(low.kept_runs, high.kept_runs),
            )
    return None


def point_for(problem: str, batch: int) -> Point | None:
    measured = rules.table("convergence").get(problem, {})
    return interpolate({size: Point.of(epochs) for size, epochs in measured.items()}, batch)
