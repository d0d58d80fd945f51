"""Who stands where, from the checker's verdicts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fractalbench import rules
from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.report.studies import Study, find_studies

Summary = Mapping[str, Any]


@dataclass(frozen=True)
class Entry:
    place: int
    within_noise_of: list[int]
    """The places whose confidence intervals overlap this one's."""
    path: str
    summary: Summary


@dataclass(frozen=True)
class Board:
    problem: str
    division: str
    apart: bool
    """Vendors' own code in the closed division, which no convergence point could vouch for."""
    entries: list[Entry]

    @property
    def title(self) -> str:
        apart = ": own code, convergence not compared" if self.apart else ""
        return f"{self.problem}, {self.division} division{apart}"


@dataclass(frozen=True)
class Unranked:
    path: str
    reasons: list[str]


def _overlap(first: Summary, second: Summary) -> bool:
    lows, highs = zip(first["fom_interval"], second["fom_interval"], strict=True)
    return bool(max(lows) <= min(high or math.inf for high in highs))


def _entries(members: list[tuple[str, Summary]]) -> list[Entry]:
    placed = list(enumerate(sorted(members, key=lambda member: (-member[1]["fom"], member[0])), start=1))
    return [
        Entry(
            place, [n for n, (_, other) in placed if n != place and _overlap(summary, other)], path, summary
        )
        for place, (path, summary) in placed
    ]


def _reasons(verdict: Verdict) -> list[str]:
    """The first finding of each broken rule."""
    faults = {finding.rule: finding for finding in reversed(verdict.findings) if finding.is_fault}
    if faults:
        return [f"{rule}: {finding.file.name}: {finding.message}" for rule, finding in sorted(faults.items())]
    if verdict.summary is None:
        return ["SCORE-1: a single log has no score"]
    return [] if verdict.is_submission else ["SUB-2: these logs are not in a submission's layout"]


@dataclass(frozen=True)
class Leaderboard:
    boards: list[Board]
    studies: list[Study]
    unranked: list[Unranked]

    @classmethod
    def of(cls, verdicts: Iterable[Verdict]) -> Self:
        groups: dict[tuple[str, str, bool], list[tuple[str, Summary]]] = defaultdict(list)
        unranked = []
        for verdict in verdicts:
            if reasons := _reasons(verdict):
                unranked.append(Unranked(str(verdict.path), reasons))
            elif summary := verdict.summary:
                own_code = summary["implementation"] != "reference" and summary["division"] == "closed"
                apart = own_code and summary["convergence"] == "not compared"
                groups[summary["problem"], summary["division"], apart].append((str(verdict.path), summary))
        order = sorted(groups, key=lambda key: (-list(rules.problems()).index(key[0]), key))
        ranked = (summary for members in groups.values() for _, summary in members)
        return cls([Board(*key, _entries(groups[key])) for key in order], find_studies(ranked), unranked)
