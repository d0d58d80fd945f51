"""`harness compare A B...`: results against the first of them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fractalbench.harness.report import throughput_boards
from fractalbench.harness.report.compared import Compared, Difference, differences
from fractalbench.harness.report.tables import FOM_COLUMN, TextTable, marked_if_cold, with_margin
from fractalbench.harness.results.tree import holds_logs
from fractalbench.harness.scoring.comparison import Comparison, epochs_to_target
from fractalbench.harness.scoring.equal_epochs import EqualEpochs, Workload, at_epochs
from fractalbench.harness.scoring.estimate import Estimate, describe_change
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import one_line
from fractalbench.reference.runtime.errors import InputError


def figure_cells(summary: Summary, equal: EqualEpochs | None) -> dict[str, str]:
    """A result's figures with their 95% intervals, as cells of a table."""
    score = summary.scored
    epochs = epochs_to_target(summary)
    cells = {
        "epoch (s)": marked_if_cold(with_margin(score.epoch_time), not summary.has_later_epochs),
        "epochs": f"{epochs.value:.2f} ±{epochs.high - epochs.value:.2f}",
    }
    if equal:
        cells[f"FOM {at_epochs(equal.epochs)}"] = with_margin(equal.fom)
    cells[FOM_COLUMN] = with_margin(score.fom)
    cells["not fit to submit"] = ", ".join(summary.unfit_to_submit)
    return cells


def _label(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else str(number + 1)


def _judged(ratio: Estimate, lower: str, higher: str) -> str:
    word = "within the noise" if ratio.covers(1) else lower if ratio.value < 1 else higher
    return f"{describe_change(ratio)}: {word}"


def _change_rows(comparison: Comparison) -> Iterator[tuple[str, str]]:
    yield "epoch time", _judged(comparison.epoch_time, "faster", "slower")
    yield "epochs", _judged(comparison.epochs, "fewer", "more")
    if comparison.equal_epochs_fom:
        yield "equal epochs", f"FOM {_judged(comparison.equal_epochs_fom, 'lower', 'higher')}"
    else:
        yield "equal epochs", str(comparison.unequal_epochs)
    yield "FOM", _judged(comparison.fom, "lower", "higher")
    for remark in comparison.remarks():
        yield "remark", one_line(remark)


def _require_comparable(results: Sequence[Compared], needs_equal_epochs: bool) -> None:
    workloads = []
    for result in results:
        if result.summary is None:
            raise InputError(f"{result.path} cannot be compared: {result.flaw}. See `harness check`.")
        workloads.append(Workload.of(result.summary))
    for result, workload in zip(results, workloads, strict=True):
        reason = workload.mismatch(workloads[0])
        if needs_equal_epochs and not reason:
            reason = workload.unequal_epochs(workloads[0])
        if reason:
            raise InputError(f"{result.path}: {reason}. Name other results.")


def _say_labels(paths: Sequence[Path]) -> list[str]:
    labels = [_label(number) for number in range(len(paths))]
    for label, path in zip(labels, paths, strict=True):
        console.say(one_line(f"{label}  {path}"))
    return labels


def _say_differences(found: Sequence[Difference], labels: Sequence[str]) -> None:
    rows = [{"in": one.group, "key": one.key, **dict(zip(labels, one.shown, strict=True))} for one in found]
    if rows:
        TextTable.of(rows).say("What differs")
    else:
        console.say("Nothing differs in the settings, the software or the hardware.")


@dataclass(frozen=True)
class SideBySide:
    paths: list[Path]
    comparisons: list[Comparison]
    """Of each result after the first, which is the baseline."""
    differences: list[Difference]

    def _results(self) -> Iterator[tuple[Path, Summary, EqualEpochs | None]]:
        first = self.comparisons[0]
        summaries = [first.baseline, *(comparison.result for comparison in self.comparisons)]
        for path, summary in zip(self.paths, summaries, strict=True):
            applies = not Workload.of(summary).unequal_epochs(Workload.of(first.baseline))
            yield path, summary, EqualEpochs.of(summary, first.at_epochs) if applies else None

    def say(self) -> None:
        labels = _say_labels(self.paths)
        baseline = self.comparisons[0].baseline
        rows = [
            {"result": label, "date": f"{summary.date:%Y-%m-%d}", **figure_cells(summary, equal)}
            for label, (_, summary, equal) in zip(labels, self._results(), strict=True)
        ]
        TextTable.of(rows).say(f"\n{baseline.problem}, {baseline.division} division, with 95% intervals")
        for label, comparison in zip(labels[1:], self.comparisons, strict=True):
            console.say(f"{label} against A")
            console.say_rows(_change_rows(comparison))
            console.say()
        _say_differences(self.differences, labels)

    def as_json(self) -> dict[str, Any]:
        return {
            "results": [
                {
                    "path": str(path),
                    "summary": summary.as_json(),
                    "equal_epochs": equal.as_json() if equal else None,
                }
                for path, summary, equal in self._results()
            ],
            "comparisons": [comparison.as_json() for comparison in self.comparisons],
            "differences": [asdict(difference) for difference in self.differences],
        }


@dataclass(frozen=True)
class ThroughputSideBySide:
    members: list[tuple[str, ThroughputSummary]]
    differences: list[Difference]

    def say(self) -> None:
        labels = _say_labels([Path(path) for path, _ in self.members])
        rows = throughput_boards.comparison_rows([summary for _, summary in self.members])
        TextTable(["", *labels], rows).say()
        _say_differences(self.differences, labels)

    def as_json(self) -> dict[str, Any]:
        return {
            "results": [{"path": path, "throughput": summary.as_json()} for path, summary in self.members],
            "differences": [asdict(difference) for difference in self.differences],
        }


def side_by_side(
    paths: Sequence[Path], epochs: float | None, *, needs_equal_epochs: bool
) -> SideBySide | ThroughputSideBySide:
    """`epochs` is the E that the user asked for; the default is the baseline's."""
    for path in paths:
        if not holds_logs(path):
            raise InputError(f"{path} holds no logs. Name results, or only one folder for its history.")
    results = [Compared.read(path, with_description=True) for path in paths]
    _require_comparable(results, needs_equal_epochs)
    members = [(str(one.path), one.summary) for one in results if isinstance(one.summary, ThroughputSummary)]
    if members:
        return ThroughputSideBySide(members, differences(results))
    baseline, *others = (one.summary for one in results if isinstance(one.summary, Summary))
    comparisons = [Comparison.of(summary, baseline, epochs) for summary in others]
    return SideBySide([result.path for result in results], comparisons, differences(results))
