"""Who stands where, from the checker's verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.report.contest import Contest
from fractalbench.harness.report.names import FileNames
from fractalbench.harness.report.studies import Study, find_studies
from fractalbench.harness.report.submitted import description_of
from fractalbench.harness.report.throughput_boards import ThroughputBoard
from fractalbench.harness.report.throughput_boards import boards as rank_throughput
from fractalbench.harness.results.audit_record import AuditRecord
from fractalbench.harness.scoring.equal_epochs import EqualEpochs, Workload, at_epochs, pooled_epochs
from fractalbench.harness.scoring.estimate import Estimate
from fractalbench.harness.scoring.summary import Summary


@dataclass(frozen=True)
class Entry:
    path: str
    summary: Summary
    hardware: str
    """The model of its accelerator, or of its processor if it used none."""
    equal_epochs: EqualEpochs | None
    audit: AuditRecord | None
    page: str
    """Its own page, relative to the leaderboard's."""
    place: int = 0
    within_noise_of: tuple[int, ...] = ()
    """The places whose confidence intervals overlap this one's."""

    def ranked_fom(self, at_equal_epochs: bool) -> Estimate:
        return self.equal_epochs.fom if at_equal_epochs and self.equal_epochs else self.summary.scored.fom


@dataclass(frozen=True)
class Board(Contest):
    entries: list[Entry]

    @property
    def at_equal_epochs(self) -> bool:
        """Whether it is ranked by the FOM at equal epochs."""
        return self.global_batch_size is not None

    @property
    def unequal_epochs(self) -> str | None:
        """Why its results have no FOM at equal epochs."""
        return Workload.of(self.entries[0].summary).unequal_epochs()

    @property
    def shared_epochs(self) -> float | None:
        """The E of its FOMs at equal epochs, if all are of one global batch."""
        if len({entry.summary.layout.global_batch_size for entry in self.entries}) > 1:
            return None
        first = self.entries[0].equal_epochs
        return first.epochs if first else None

    @property
    def title(self) -> str:
        title = f"{self.problem}, {self.division} division"
        if self.at_equal_epochs and self.shared_epochs:
            title += f", global batch {self.global_batch_size}, by the FOM {at_epochs(self.shared_epochs)}"
        return title + self.title_suffix


@dataclass(frozen=True)
class ThroughputEntry:
    """What a report adds to a throughput result's row."""

    audit: AuditRecord | None
    page: str


@dataclass(frozen=True)
class Unranked:
    path: str
    reasons: list[str]


def _board(contest: Contest, entries: Sequence[Entry]) -> Board:
    at_equal_epochs = contest.global_batch_size is not None
    order = sorted(entries, key=lambda entry: (-entry.ranked_fom(at_equal_epochs).value, entry.path))
    foms = {place: entry.ranked_fom(at_equal_epochs) for place, entry in enumerate(order, start=1)}
    placed = []
    for place, entry in enumerate(order, start=1):
        near = tuple(other for other, fom in foms.items() if other != place and fom.overlaps(foms[place]))
        placed.append(replace(entry, place=place, within_noise_of=near))
    return Board(contest.problem, contest.division, contest.apart, contest.global_batch_size, placed)


def _reasons(verdict: Verdict) -> list[str]:
    """The first finding of each broken rule."""
    faults = {finding.rule: finding for finding in reversed(verdict.findings) if finding.is_fault}
    if faults:
        return [f"{rule}: {finding.file.name}: {finding.message}" for rule, finding in sorted(faults.items())]
    if verdict.summary is None and verdict.throughput is None:
        return ["SCORE-1: a single log has no score"]
    return [] if verdict.is_submission else ["SUB-2: these logs are not in a submission's layout"]


def _hardware(verdict: Verdict, summary: Summary) -> str:
    """What the ranks measured comes before what the submitter declared."""
    on_cpus = summary.device == "cpu"
    if measured := summary.processor if on_cpus else summary.accelerator:
        return measured
    declared = description_of(verdict).get(
        "host_processor_model_name" if on_cpus else "accelerator_model_name"
    )
    return f"{declared} (declared)" if declared else ""


def _epochs_by_workload(summaries: Iterable[Summary]) -> Mapping[Workload, float]:
    """The pooled epochs of scored results, wherever the FOM at equal epochs applies."""
    groups = defaultdict(list)
    for summary in summaries:
        if not Workload.of(summary).unequal_epochs():
            groups[Workload.of(summary)].append(summary)
    return {workload: pooled_epochs(members) for workload, members in groups.items()}


def _boards(
    ranked: Sequence[tuple[Verdict, Summary]], names: FileNames, at_equal_epochs: bool
) -> list[Board]:
    pooled = _epochs_by_workload(summary for _, summary in ranked)
    groups = defaultdict(list)
    for verdict, summary in ranked:
        epochs = pooled.get(Workload.of(summary))
        entry = Entry(
            path=str(verdict.path),
            summary=summary,
            hardware=_hardware(verdict, summary),
            equal_epochs=EqualEpochs.of(summary, epochs) if epochs else None,
            audit=verdict.audit,
            page=f"pages/{names.take(summary.submitter, summary.system, summary.problem)}.html",
        )
        groups[Contest.of(summary, at_equal_epochs)].append(entry)
    return [_board(contest, groups[contest]) for contest in sorted(groups, key=Contest.order)]


@dataclass(frozen=True)
class Leaderboard:
    boards: list[Board]
    studies: list[Study]
    unranked: list[Unranked]
    throughput_boards: list[ThroughputBoard]
    throughput_entries: Mapping[str, ThroughputEntry]
    """By path."""

    @classmethod
    def of(cls, verdicts: Iterable[Verdict], *, at_equal_epochs: bool = False) -> Self:
        ranked: list[tuple[Verdict, Summary]] = []
        throughput_members = []
        throughput_entries = {}
        unranked = []
        names = FileNames()
        for verdict in verdicts:
            path = str(verdict.path)
            if reasons := _reasons(verdict):
                unranked.append(Unranked(path, reasons))
            elif verdict.summary:
                ranked.append((verdict, verdict.summary))
            elif summary := verdict.throughput:
                name = names.take(summary.submitter, summary.system, summary.problem, "throughput")
                throughput_members.append((path, summary))
                throughput_entries[path] = ThroughputEntry(verdict.audit, f"pages/{name}.html")
        return cls(
            boards=_boards(ranked, names, at_equal_epochs),
            studies=find_studies(summary for _, summary in ranked),
            unranked=unranked,
            throughput_boards=rank_throughput(throughput_members),
            throughput_entries=throughput_entries,
        )
