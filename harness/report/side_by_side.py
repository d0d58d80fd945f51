"""`harness compare A B...`: results against the first of them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from fractalbench.harness.report.compared import Compared, Difference, differences
from fractalbench.harness.report.tables import FOM_COLUMN, TextTable, with_margin
from fractalbench.harness.scoring.comparison import Comparison, epochs_to_target
from fractalbench.harness.scoring.equal_epochs import EqualEpochs, Workload, at_epochs
from fractalbench.harness.scoring.estimate import Estimate, describe_change
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import one_line
from fractalbench.reference.runtime.errors import InputError


def figure_cells(summary: Summary, equal: EqualEpochs | None) -> dict[str, str]:
    """A result's figures with their 95% intervals, as cells of a table."""
    score = summary.scored
    epochs = epochs_to_target(summary)
    cells = {
        "epoch (s)": with_margin(score.epoch_time) + ("" if summary.has_later_epochs else ", cold"),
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


def _usable(result: Compared) -> Summary:
    if result.flaw or result.summary is None:
        raise InputError(f"{result.path} cannot be compared: {result.flaw}. See `harness check`.")
    return result.summary


@dataclass(frozen=True)
class SideBySide:
    paths: list[Path]
    comparisons: list[Comparison]
    """Of each result after the first, which is the baseline."""
    differences: list[Difference]

    @classmethod
    def of(cls, results: Sequence[Compared], epochs: float | None, *, needs_equal_epochs: bool) -> Self:
        """`epochs` is the E that the user asked for; the default is the baseline's."""
        baseline, *others = map(_usable, results)
        for result, summary in zip(results[1:], others, strict=True):
            workload = Workload.of(summary)
            reason = workload.mismatch(Workload.of(baseline))
            if needs_equal_epochs and not reason:
                reason = workload.unequal_epochs(Workload.of(baseline))
            if reason:
                raise InputError(f"{result.path}: {reason}. Name other results.")
        comparisons = [Comparison.of(summary, baseline, epochs) for summary in others]
        return cls([result.path for result in results], comparisons, differences(results))

    def _results(self) -> Iterator[tuple[Path, Summary, EqualEpochs | None]]:
        first = self.comparisons[0]
        summaries = [first.baseline, *(comparison.result for comparison in self.comparisons)]
        for path, summary in zip(self.paths, summaries, strict=True):
            applies = not Workload.of(summary).unequal_epochs(Workload.of(first.baseline))
            yield path, summary, EqualEpochs.of(summary, first.at_epochs) if applies else None

    def say(self) -> None:
        labels = [_label(number) for number in range(len(self.paths))]
        for label, path in zip(labels, self.paths, strict=True):
            console.say(one_line(f"{label}  {path}"))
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
        if not self.differences:
            console.say("Nothing differs in the settings, the software or the hardware.")
            return
        rows = [
            {"in": one.group, "key": one.key, **dict(zip(labels, one.shown, strict=True))}
            for one in self.differences
        ]
        TextTable.of(rows).say("What differs")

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
