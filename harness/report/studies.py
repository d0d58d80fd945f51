"""Scaling studies, put together from the summaries of their points."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Summary = Mapping[str, Any]


@dataclass(frozen=True)
class StudyPoint:
    ranks: int
    shards: list[int]
    global_batch_size: int
    epochs: float
    fom: float
    fom_efficiency: float
    """FOM per rank, as a fraction of the smallest point's."""
    step_time_s: float | None
    step_efficiency: float | None
    """Likewise voxels per second and rank, in which epochs play no part."""


@dataclass(frozen=True)
class Study:
    submitter: str
    name: str
    scaling: str
    problem: str
    division: str
    points: list[StudyPoint]


def _point(summary: Summary, first: Summary) -> StudyPoint:
    layout = summary["layout"]

    def efficiency(key: str) -> float:
        return float(summary[key] / layout["ranks"] / (first[key] / first["layout"]["ranks"]))

    return StudyPoint(
        ranks=layout["ranks"],
        shards=layout["shards"],
        global_batch_size=layout["global_batch_size"],
        epochs=summary["epochs"],
        fom=summary["fom"],
        fom_efficiency=efficiency("fom"),
        step_time_s=summary["step_time_s"],
        step_efficiency=efficiency("voxels_per_s")
        if summary["step_time_s"] and first["step_time_s"]
        else None,
    )


def find_studies(summaries: Iterable[Summary]) -> list[Study]:
    """Of scored results. Points that did not keep the study's batch or code form a study of their own."""
    groups = defaultdict(list)
    for summary in summaries:
        if study := summary["study"]:
            layout = summary["layout"]
            kept = layout["global_batch_size"] // (
                layout["replicas"] or 1 if study["scaling"] == "weak" else 1
            )
            title = (
                summary["submitter"],
                study["name"],
                study["scaling"],
                summary["problem"],
                summary["division"],
            )
            groups[title, kept, summary["implementation"]].append(summary)
    studies = []
    for (title, *_), members in sorted(groups.items()):
        members.sort(key=lambda summary: summary["layout"]["ranks"])
        studies.append(Study(*title, [_point(summary, members[0]) for summary in members]))
    return studies
