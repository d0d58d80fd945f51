"""Acceptance testing: a floor for the FOM, given outright or as an earlier result less a tolerance."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fractalbench.harness.compliance.checker import Verdict, check_result
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.scoring import convergence
from fractalbench.harness.terminal.text import figure
from fractalbench.reference.runtime.errors import InputError

DEFAULT_TOLERANCE = 5.0

Summary = Mapping[str, Any]


def _cause(slower: float, longer: float) -> str:
    """From the factors by which the time per epoch and the epochs have grown."""
    moved = "Speed moved" if slower >= longer else "Epochs moved"
    return f"{moved}: time per epoch {slower - 1:+.1%}, epochs to target {longer - 1:+.1%}"


def _against_floor(summary: Summary, floor: float) -> str:
    """A bare number has no epochs of its own, so the reference's stand in."""
    point = convergence.point_for(summary["problem"], summary["layout"]["global_batch_size"])
    if point is None:
        return "With --baseline, this would say whether speed or epochs moved"
    longer = summary["epochs"] / point.mean
    return f"{_cause(floor / summary['fom'] / longer, longer)}, against the reference's epochs"


@dataclass(frozen=True)
class Acceptance:
    min_fom: float | None
    baseline: Summary | None
    tolerance: float
    """Per cent of the baseline's FOM."""

    @classmethod
    def of(cls, min_fom: float | None, path: Path | None, tolerance: float | None) -> Self:
        """`path` is that of the baseline."""
        baseline = None
        if path is not None:
            verdict = check_result(path) if path.is_dir() else None
            if verdict is None or not verdict.passed or verdict.summary is None:
                raise InputError(f"the baseline {path} is no result that passes `harness check`. Name one.")
            baseline = verdict.summary
        elif tolerance is not None:
            raise InputError("--tolerance needs --baseline. Name the earlier result.")
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        return cls(min_fom, baseline, tolerance)

    def mismatch(self, problem: str, division: str) -> str | None:
        if self.baseline and (self.baseline["problem"], self.baseline["division"]) != (problem, division):
            theirs = f"{self.baseline['problem']} in the {self.baseline['division']} division"
            return f"the baseline is {theirs}, and cannot be compared with {problem} in the {division} one"
        return None

    def _shortfalls(self, summary: Summary | None) -> Iterator[str]:
        if summary is None or summary["fom"] is None:
            yield "there is no FOM to accept"
            return
        fom, baseline = summary["fom"], self.baseline
        if self.min_fom and fom < self.min_fom:
            cause = _against_floor(summary, self.min_fom)
            yield f"FOM {figure(fom)} is below {figure(self.min_fom)}. {cause}"
        if mismatch := self.mismatch(summary["problem"], summary["division"]):
            yield mismatch
        elif baseline and fom < baseline["fom"] * (1 - self.tolerance / 100):
            longer = summary["epochs"] / baseline["epochs"]
            yield (
                f"FOM {figure(fom)} is {1 - fom / baseline['fom']:.1%} below the baseline's, "
                f"and {self.tolerance:g}% is allowed. {_cause(baseline['fom'] / fom / longer, longer)}"
            )

    def judge(self, verdict: Verdict) -> None:
        if self.min_fom or self.baseline:
            verdict.add(
                Finding("ACCEPT-1", verdict.path, 0, text) for text in self._shortfalls(verdict.summary)
            )
