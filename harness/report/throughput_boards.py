"""Several throughput results: ranked among themselves, or side by side."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fractalbench.harness.report.contest import Contest
from fractalbench.harness.report.throughput import optional_figure
from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal.hostlist import hostlist
from fractalbench.harness.terminal.text import one_line

FORMAT_VERSION = 1

Member = tuple[str, ThroughputSummary]
"""A result's path, and its summary."""

_COLUMNS: dict[str, Callable[[ThroughputSummary], str]] = {
    "submitter": lambda summary: summary.submitter,
    "system": lambda summary: summary.system,
    "models an hour": lambda summary: optional_figure(summary.models_per_hour),
    "epochs an hour": lambda summary: optional_figure(summary.epochs_per_hour),
    "ranks": lambda summary: f"{summary.ranks:,}",
    "ranks of an instance": lambda summary: f"{summary.instance_layout.ranks:,}",
    "instances that count": lambda summary: f"{summary.instances_counted:,} of {summary.instances:,}",
    "to train all (s)": lambda summary: optional_figure(summary.time_to_train_all_s),
    "processor": lambda summary: summary.processor or summary.device,
    "nodes": lambda summary: f"{summary.nodes:,}",
    "global batch": lambda summary: str(summary.instance_layout.global_batch_size),
    "precision": lambda summary: summary.precision,
    "date": lambda summary: f"{summary.date:%Y-%m-%d}",
}
_CSV_KEYS = (
    *("submitter", "system", "problem", "division", "implementation", "date", "processor", "precision"),
    *("nodes", "ranks", "instances", "instances_counted", "time_to_train_all_s", "models_per_hour"),
    *("epochs_per_hour", "epoch_time_s", "epochs", "convergence"),
)


def _without_instances(summary: ThroughputSummary) -> dict[str, Any]:
    return {key: value for key, value in summary.as_json().items() if key != "runs"}


@dataclass(frozen=True)
class ThroughputBoard(Contest):
    members: list[Member]
    """The most models an hour first."""

    header = ("#", *_COLUMNS)

    @property
    def title(self) -> str:
        return f"{self.problem} throughput, {self.division} division{self.title_suffix}"

    @property
    def rows(self) -> list[list[str]]:
        return [
            [str(place), *(one_line(cell(summary)) for cell in _COLUMNS.values())]
            for place, (_, summary) in enumerate(self.members, start=1)
        ]

    def as_json(self) -> dict[str, Any]:
        entries = [
            {"place": place, "path": path, "summary": _without_instances(summary)}
            for place, (path, summary) in enumerate(self.members, start=1)
        ]
        return {"problem": self.problem, "division": self.division, "apart": self.apart, "entries": entries}


def boards(members: Iterable[Member]) -> list[ThroughputBoard]:
    """`members` have passed the check."""
    groups: dict[Contest, list[Member]] = defaultdict(list)
    for path, summary in sorted(members, key=lambda member: (-(member[1].models_per_hour or 0), member[0])):
        groups[Contest.of(summary)].append((path, summary))
    contests = sorted(groups, key=Contest.order)
    return [ThroughputBoard(**asdict(contest), members=groups[contest]) for contest in contests]


def as_csv(ranked: Iterable[ThroughputBoard], as_cell: Callable[[str], str]) -> str:
    """`as_cell` keeps a spreadsheet from running a submitter's text."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        ["place", *_CSV_KEYS, "instance_ranks", "global_batch_size", "ranked_apart", "path", "format_version"]
    )
    for board in ranked:
        for place, (path, summary) in enumerate(board.members, start=1):
            stated = _without_instances(summary)
            values = [
                *(stated[key] for key in _CSV_KEYS),
                summary.instance_layout.ranks,
                summary.instance_layout.global_batch_size,
                int(board.apart),
                path,
            ]
            cells = (as_cell(value) if isinstance(value, str) else value for value in values)
            writer.writerow([place, *cells, FORMAT_VERSION])
    return text.getvalue()


def _against_first(values: Sequence[float | None]) -> list[str]:
    first, *others = values
    changes = [f" ({value / first - 1:+.1%})" if value and first else "" for value in others]
    return [optional_figure(value) + change for value, change in zip(values, ["", *changes], strict=True)]


def comparison_rows(summaries: Sequence[ThroughputSummary]) -> list[list[str]]:
    """With a column for each result, which are comparable. Changes are from the first."""
    figures = {
        "epochs an hour": [summary.epochs_per_hour for summary in summaries],
        "epoch time (s)": [summary.epoch_time_s for summary in summaries],
        "epochs to target": [summary.epochs for summary in summaries],
        "to train all (s)": [summary.time_to_train_all_s for summary in summaries],
        "models an hour": [summary.models_per_hour for summary in summaries],
    }
    texts: dict[str, Callable[[ThroughputSummary], str]] = {
        **{name: cell for name, cell in _COLUMNS.items() if name not in figures},
        "shards": lambda summary: "x".join(map(str, summary.instance_layout.shards)),
        "implementation": lambda summary: summary.implementation,
        "slow hosts": lambda summary: hostlist(summary.slow_hosts) or "none",
    }
    rows = [[name, *_against_first(values)] for name, values in figures.items()]
    rows += [[name, *(one_line(cell(summary)) for summary in summaries)] for name, cell in texts.items()]
    return rows
