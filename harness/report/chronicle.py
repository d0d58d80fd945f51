"""`harness compare FOLDER`: all campaigns below a folder, those that `--new` set aside included."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fractalbench.harness.report.compared import Compared
from fractalbench.harness.report.figures import save
from fractalbench.harness.report.history import History, find_histories
from fractalbench.harness.report.names import FileNames
from fractalbench.harness.report.tables import TextTable
from fractalbench.harness.report.throughput import optional_figure
from fractalbench.harness.results.tree import holds_logs
from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.hostlist import hostlist
from fractalbench.harness.terminal.text import one_line
from fractalbench.reference.runtime.errors import InputError


def _find_campaigns(folder: Path) -> list[Path]:
    """Below a submitter's folder, one of its systems, or a folder of submitters."""
    whole = folder.resolve()
    if (folder / "results").is_dir() or (folder / "earlier").is_dir():
        found = [*folder.glob("results/*/*"), *folder.glob("earlier/*/*")]
    elif whole.parent.name == "results":
        found = [*folder.glob("*"), *(whole.parents[1] / "earlier" / whole.name).glob("*")]
    else:
        found = [*folder.glob("*/results/*/*"), *folder.glob("*/earlier/*/*")]
    return sorted(path for path in found if not path.name.startswith(".") and holds_logs(path))


def _throughput_by_date(results: Sequence[Compared]) -> list[tuple[Path, ThroughputSummary]]:
    found = [(one.path, one.summary) for one in results if isinstance(one.summary, ThroughputSummary)]
    return sorted(found, key=lambda pair: (pair[1].submitter, pair[1].system, pair[1].problem, pair[1].date))


def _throughput_rows(measurements: Sequence[tuple[Path, ThroughputSummary]]) -> TextTable:
    return TextTable.of(
        [
            {
                "system": summary.system,
                "problem": summary.problem,
                "date (UTC)": f"{summary.date:%Y-%m-%d %H:%M}",
                "instances": f"{summary.instances:,}",
                "epochs an hour": optional_figure(summary.epochs_per_hour),
                "models an hour": optional_figure(summary.models_per_hour),
                "slow hosts": hostlist(summary.slow_hosts),
                "folder": path.name,
            }
            for path, summary in measurements
        ]
    )


@dataclass(frozen=True)
class Chronicle:
    histories: dict[Path, History]
    """By the file of each one's plot."""
    throughput: list[tuple[Path, ThroughputSummary]]
    left_out: list[Compared]

    @property
    def is_empty(self) -> bool:
        return not self.histories and not self.throughput

    def say(self) -> None:
        for history in self.histories.values():
            history.say()
        if self.throughput:
            _throughput_rows(self.throughput).say("throughput results")
        for result in self.left_out:
            console.say(one_line(f"left out: {result.path}: {result.flaw}"))
        for plot in self.histories:
            console.say(f"Wrote {plot}")

    def as_json(self) -> dict[str, Any]:
        return {
            "histories": [
                {"plot": str(plot), "campaigns": history.as_json()}
                for plot, history in self.histories.items()
            ],
            "throughput": [{"path": str(path), "throughput": one.as_json()} for path, one in self.throughput],
            "left_out": [{"path": str(result.path), "reason": result.flaw} for result in self.left_out],
        }


def write_chronicle(folder: Path, epochs: float | None, out: Path) -> Chronicle:
    """Saves its plots in `out`. `epochs` is the E that the user asked for; the default is pooled."""
    if holds_logs(folder):
        raise InputError(f"{folder} is one result. Name a second, or its submitter's folder for its history.")
    # A system's description is that of its latest campaign, so only the logs can say what changed.
    results = [Compared.read(path, with_description=False) for path in _find_campaigns(folder)]
    if not results:
        raise InputError(f"{folder} holds no campaign. Name a submitter's folder, such as results/local.")
    names = FileNames()
    histories = {}
    for history in find_histories(results, epochs):
        latest = history.latest
        name = names.take("history", latest.submitter, latest.system, latest.problem)
        histories[save(history.plot(), out / f"{name}.png")] = history
    return Chronicle(histories, _throughput_by_date(results), [result for result in results if result.flaw])
