"""The files of `harness report`."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fractalbench.harness.compliance.checker import check_result
from fractalbench.harness.report import exports, pages, throughput_boards, throughput_page, trend_plots
from fractalbench.harness.report.figures import save
from fractalbench.harness.report.leaderboard import Entry, Leaderboard
from fractalbench.harness.report.names import FileNames
from fractalbench.harness.report.submitted import description_of, prediction_of
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import describe

_SLIDE_DPI = 250
_INDEX = "leaderboard.json"
_THROUGHPUT_CSV = "throughput.csv"
_PAGE = re.compile(r"pages/[a-z0-9-]+\.html")
_SCALING_PLOTS = {"fom": trend_plots.fom_against_ranks, "step-time": trend_plots.step_time_against_ranks}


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


def _throughput_page(path: str) -> bytes:
    verdict = check_result(Path(path))
    assert verdict.throughput is not None
    stated = next(run.stated for run in verdict.runs if run.has_ended)
    return throughput_page.result_page(verdict.throughput, verdict.findings, description_of(verdict), stated)


def _write_result_pages(leaderboard: Leaderboard, out: Path) -> None:
    drawings = {
        entry.page: partial(_result_page, entry) for board in leaderboard.boards for entry in board.entries
    }
    for path, entry in leaderboard.throughput_entries.items():
        drawings[entry.page] = partial(_throughput_page, path)
    for name, draw in drawings.items():
        try:
            page = draw()
        except Exception as error:  # Whatever one submission holds, the others still get their pages.
            console.warn(f"{out / name} was not drawn: {describe(error)}")
        else:
            _write(out / name, page)


def _plot_files(names: FileNames, submitter: str, study: str, scaling: str, problem: str) -> dict[str, str]:
    """By quantity."""
    name = names.take("scaling", submitter, study, scaling, problem)
    return {quantity: f"{name}-{quantity}.png" for quantity in _SCALING_PLOTS}


def _write_scaling_plots(leaderboard: Leaderboard, out: Path) -> Iterator[Path]:
    names = FileNames()
    for study in leaderboard.studies:
        files = _plot_files(names, study.submitter, study.name, study.scaling, study.problem)
        for quantity, draw in _SCALING_PLOTS.items():
            if axes := draw(study):
                yield save(axes.figure, out / files[quantity], dpi=_SLIDE_DPI)


def _earlier_files(out: Path) -> list[str]:
    """Those of an earlier report that the next may not replace. Its index tells them from a user's own."""
    try:
        index = json.loads((out / _INDEX).read_bytes())
        boards = [*index["boards"], *index["throughput_boards"]]
        linked = [entry["page"] for board in boards for entry in board["entries"]]
        files = [page for page in linked if _PAGE.fullmatch(page)]
        names = FileNames()
        for study in index["studies"]:
            plots = _plot_files(names, study["submitter"], study["name"], study["scaling"], study["problem"])
            files += plots.values()
    except (OSError, ValueError, KeyError, TypeError):
        # No report is there, or one of release 1.0, which wrote none of these files.
        return []
    return [*files, _THROUGHPUT_CSV] if index["throughput_boards"] else files


def write_report(leaderboard: Leaderboard, out: Path) -> list[Path]:
    """Returns the files, without the page of each result."""
    for name in _earlier_files(out):
        (out / name).unlink(missing_ok=True)
    written = [
        _write(out / "leaderboard.html", pages.leaderboard_page(leaderboard)),
        # With a byte-order mark, without which Excel garbles accents.
        _write(out / "leaderboard.csv", exports.as_csv(leaderboard).encode("utf-8-sig")),
        _write(out / _INDEX, exports.as_json(leaderboard).encode()),
        *_write_scaling_plots(leaderboard, out),
    ]
    if leaderboard.throughput_boards:
        text = throughput_boards.as_csv(leaderboard.throughput_boards, exports.text_cell)
        written.append(_write(out / _THROUGHPUT_CSV, text.encode("utf-8-sig")))
    _write_result_pages(leaderboard, out)
    return written
