"""Which results are ranked against each other, and the order of their boards."""

from dataclasses import dataclass
from typing import Self

from fractalbench import rules
from fractalbench.harness.scoring.equal_epochs import Workload
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.scoring.throughput import ThroughputSummary


@dataclass(frozen=True)
class Contest:
    """Results of one contest are ranked against each other."""

    problem: str
    division: str
    apart: bool
    """Vendors' own code in the closed division, which no convergence point could vouch for."""
    global_batch_size: int | None
    """Only where the ranking is by the FOM at equal epochs, which holds within one global batch."""

    @classmethod
    def of(cls, summary: Summary | ThroughputSummary, at_equal_epochs: bool = False) -> Self:
        is_closed = summary.division == "closed"
        convergence = summary.scored.convergence if isinstance(summary, Summary) else summary.convergence
        apart = is_closed and summary.own_code is not None and convergence == "not compared"
        batch = Workload.of(summary).global_batch_size if at_equal_epochs and is_closed else None
        return cls(summary.problem, summary.division, apart, batch)

    def order(self) -> tuple[int, str, bool, int]:
        """The largest problem comes first."""
        size = list(rules.problems()).index(self.problem)
        return -size, self.division, self.apart, self.global_batch_size or 0

    @property
    def title_suffix(self) -> str:
        return ": own code, convergence not compared" if self.apart else ""
