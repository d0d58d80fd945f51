"""One system's campaigns of one problem by date, each against the one before."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fractalbench.harness.report import trend_plots
from fractalbench.harness.report.compared import Compared, Difference, differences
from fractalbench.harness.report.side_by_side import figure_cells
from fractalbench.harness.report.tables import FOM_COLUMN, TextTable
from fractalbench.harness.scoring.comparison import Comparison
from fractalbench.harness.scoring.equal_epochs import EqualEpochs, Workload, at_epochs, pooled_epochs
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import change, one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Milestone:
    """One campaign of a history."""

    path: Path
    summary: Summary
    equal_epochs: EqualEpochs | None
    since_last: Comparison | None
    differences: list[Difference]
    """From the campaign before."""

    def cells(self) -> dict[str, str]:
        moved = ""
        if self.since_last:
            ratio = self.since_last.epoch_time
            moved = change(ratio.value) + (", within the noise" if ratio.covers(1) else "")
        figures = figure_cells(self.summary, self.equal_epochs)
        return {
            "date (UTC)": f"{self.summary.date:%Y-%m-%d %H:%M}",
            "epoch (s)": figures["epoch (s)"],
            "change": moved,
            **figures,
            "folder": self.path.name,
        }

    def notes(self) -> Iterator[str]:
        for difference in self.differences:
            before, after = difference.shown
            yield f"{difference.key} was {before}, and is {after}."
        if self.since_last:
            yield from self.since_last.remarks()


@dataclass(frozen=True)
class History:
    """Of one system, problem, division and global batch."""

    milestones: list[Milestone]

    @classmethod
    def of(cls, campaigns: Sequence[tuple[Compared, Summary]], epochs: float | None) -> Self:
        ordered = sorted(campaigns, key=lambda campaign: campaign[1].date)
        epochs = epochs or pooled_epochs(summary for _, summary in ordered)
        applies = not Workload.of(ordered[0][1]).unequal_epochs()
        milestones = []
        for before, (result, summary) in zip(itertools.chain([None], ordered), ordered, strict=False):
            milestones.append(
                Milestone(
                    path=result.path,
                    summary=summary,
                    equal_epochs=EqualEpochs.of(summary, epochs) if applies else None,
                    since_last=Comparison.of(summary, before[1], epochs) if before else None,
                    differences=differences([before[0], result]) if before else [],
                )
            )
        return cls(milestones)

    @property
    def latest(self) -> Summary:
        return self.milestones[-1].summary

    @property
    def workload(self) -> str:
        latest = self.latest
        return f"{latest.problem}, {latest.division} division, global batch {latest.layout.global_batch_size}"

    def say(self) -> None:
        title = one_line(f"{self.latest.submitter}, {self.latest.system}: {self.workload}")
        TextTable.of([one.cells() for one in self.milestones]).say(f"{title}, with 95% intervals")
        notes = [
            one_line(f"{one.summary.date:%Y-%m-%d %H:%M}, against the campaign before: {note}")
            for one in self.milestones
            for note in one.notes()
        ]
        if notes:
            console.say("\n".join([*notes, ""]))

    def plot(self) -> "Figure":
        panels = defaultdict(list)
        for one in self.milestones:
            date = one.summary.date
            panels["epoch (s)"].append((date, one.summary.scored.epoch_time))
            if one.equal_epochs:
                panels[f"FOM {at_epochs(one.equal_epochs.epochs)}"].append((date, one.equal_epochs.fom))
            panels[FOM_COLUMN].append((date, one.summary.scored.fom))
        return trend_plots.against_dates(self.workload, panels)

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "path": str(one.path),
                "summary": one.summary.as_json(),
                "equal_epochs": one.equal_epochs.as_json() if one.equal_epochs else None,
                "comparison": one.since_last.as_json() if one.since_last else None,
                "differences": [asdict(difference) for difference in one.differences],
            }
            for one in self.milestones
        ]


def find_histories(results: Sequence[Compared], epochs: float | None) -> list[History]:
    """Of the results without a flaw. `epochs` is the E that the user asked for; the default is pooled."""
    groups = defaultdict(list)
    for result in results:
        if isinstance(summary := result.summary, Summary):
            key = (summary.submitter, summary.system, *asdict(Workload.of(summary)).values())
            groups[key].append((result, summary))
    return [History.of(groups[key], epochs) for key in sorted(groups)]
