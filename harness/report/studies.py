"""Scaling studies, put together from the summaries of their points."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fractalbench.harness.scoring.summary import Summary


@dataclass(frozen=True)
class StudyPoint:
    ranks: int
    shards: list[int]
    global_batch_size: int
    epochs: float
    fom: float
    fom_interval: list[float | None]
    fom_efficiency: float
    """FOM per rank, as a fraction of the smallest point's."""
    epoch_time_s: float
    epoch_time_is_cold: bool
    """Whether it is that of the first epoch, since no run had a second."""
    epoch_efficiency: float
    """Likewise epochs per second and rank, in which luck plays no part."""
    epoch_efficiency_is_cold: bool
    """Whether it compares first epochs, since this point or the smallest had no others."""
    step_time_s: float | None
    step_time_range: list[float] | None
    """Of the fastest and the slowest run."""
    step_efficiency: float | None
    """Likewise voxels per second and rank."""


@dataclass(frozen=True)
class Study:
    submitter: str
    name: str
    scaling: str
    problem: str
    division: str
    points: list[StudyPoint]


def _point(summary: Summary, smallest: Summary) -> StudyPoint:
    score = summary.scored
    growth = summary.layout.ranks / smallest.layout.ranks
    step_times = [run.step_time_s for run in summary.runs if run.step_time_s]
    step_efficiency = None
    if summary.voxels_per_s and smallest.voxels_per_s:
        step_efficiency = summary.voxels_per_s / smallest.voxels_per_s / growth
    both_are_warm = summary.has_later_epochs and smallest.has_later_epochs
    if both_are_warm:
        epoch_speedup = smallest.scored.epoch_time.value / score.epoch_time.value
    else:
        epoch_speedup = smallest.scored.first_epoch_time_s / score.first_epoch_time_s
    return StudyPoint(
        ranks=summary.layout.ranks,
        shards=list(summary.layout.shards),
        global_batch_size=summary.layout.global_batch_size,
        epochs=score.epochs,
        fom=score.fom.value,
        fom_interval=score.fom.interval,
        fom_efficiency=score.fom.value / smallest.scored.fom.value / growth,
        epoch_time_s=score.epoch_time.value,
        epoch_time_is_cold=not summary.has_later_epochs,
        epoch_efficiency=epoch_speedup / growth,
        epoch_efficiency_is_cold=not both_are_warm,
        step_time_s=summary.step_time_s,
        step_time_range=[min(step_times), max(step_times)] if step_times else None,
        step_efficiency=step_efficiency,
    )


def _kept_batch(summary: Summary, scaling: str) -> int:
    """The global batch in a strong study, and the local batch in a weak one."""
    layout = summary.layout
    return (
        layout.global_batch_size // max(1, layout.replicas) if scaling == "weak" else layout.global_batch_size
    )


def find_studies(summaries: Iterable[Summary]) -> list[Study]:
    """Of scored results. Points that did not keep the study's batch or code form a study of their own."""
    groups = defaultdict(list)
    for summary in summaries:
        if study := summary.study:
            title = (summary.submitter, study["name"], study["scaling"], summary.problem, summary.division)
            groups[title, _kept_batch(summary, study["scaling"]), summary.implementation].append(summary)
    studies = []
    for (title, *_), members in sorted(groups.items()):
        members.sort(key=lambda summary: summary.layout.ranks)
        studies.append(Study(*title, [_point(summary, members[0]) for summary in members]))
    return studies
