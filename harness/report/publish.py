"""The files of `harness report`."""

from collections.abc import Iterator
from pathlib import Path

from fractalbench.harness.compliance.checker import check_result
from fractalbench.harness.report import exports, pages, trend_plots
from fractalbench.harness.report.figures import save
from fractalbench.harness.report.leaderboard import Entry, Leaderboard
from fractalbench.harness.report.names import FileNames
from fractalbench.harness.report.submitted import description_of, prediction_of
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import describe

_SLIDE_DPI = 250


def _write(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(path, content)
    return path


def _result_page(entry: Entry) -> bytes:
    """Drawn afresh from the logs. Nothing checks a submission's own report.html, so no link leads there."""
    verdict = check_result(Path(entry.path))
    return pages.result_page(
        verdict,
        description_of(verdict),
        prediction_of(verdict),
        epochs=entry.equal_epochs.epochs if entry.equal_epochs else None,
        audit=entry.audit,
    )


def _write_result_pages(leaderboard: Leaderboard, out: Path) -> None:
    entries = [entry for board in leaderboard.boards for entry in board.entries]
    for entry in entries:
        try:
            page = _result_page(entry)
        except Exception as error:  # Whatever one submission holds, the others still get their pages.
            console.warn(f"the page of {entry.path} was not drawn: {describe(error)}")
        else:
            _write(out / entry.page, page)


def _write_scaling_plots(leaderboard: Leaderboard, out: Path) -> Iterator[Path]:
    names = FileNames()
    for study in leaderboard.studies:
        name = names.take("scaling", study.submitter, study.name, study.scaling, study.problem)
        for quantity, axes in (
            ("fom", trend_plots.fom_against_ranks(study)),
            ("step-time", trend_plots.step_time_against_ranks(study)),
        ):
            if axes:
                yield save(axes.figure, out / f"{name}-{quantity}.png", dpi=_SLIDE_DPI)


def write_report(leaderboard: Leaderboard, out: Path) -> list[Path]:
    """Returns the files, without the page of each result."""
    written = [
        _write(out / "leaderboard.html", pages.leaderboard_page(leaderboard)),
        # With a byte-order mark, without which Excel garbles accents.
        _write(out / "leaderboard.csv", exports.as_csv(leaderboard).encode("utf-8-sig")),
        _write(out / "leaderboard.json", exports.as_json(leaderboard).encode()),
        *_write_scaling_plots(leaderboard, out),
    ]
    _write_result_pages(leaderboard, out)
    return written
