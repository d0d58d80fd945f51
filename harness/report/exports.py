"""The leaderboard as CSV and JSON."""

import csv
import io
import json
from dataclasses import asdict
from typing import Any

from fractalbench.harness.report.leaderboard import Board, Entry, Leaderboard
from fractalbench.harness.report.throughput_boards import ThroughputBoard
from fractalbench.harness.terminal.text import one_line

FORMAT_VERSION = 1
# Programs may read these by position, so a new column goes just before the last.
_COLUMNS = (
    *("place", "problem", "division", "submitter", "system", "implementation", "convergence", "fom"),
    *("time_to_train_s", "measured_time_s", "energy_j", "epochs", "spread", "step_time_s", "voxels_per_s"),
    *("flops_per_s", "fom_low", "fom_high", "nodes", "ranks", "replicas", "global_batch_size", "shards"),
    *("within_noise_of", "ranked_apart", "path", "reason"),
    *("date", "hardware", "precision", "epoch_time_s", "epoch_time_low", "epoch_time_high"),
    *("first_epoch_time_s", "equal_epochs", "equal_epochs_fom", "equal_epochs_fom_low"),
    *("equal_epochs_fom_high", "ranked_by", "audit"),
    "format_version",
)


def text_cell(text: str) -> str:
    """A spreadsheet would run text that starts like a formula, also after a semicolon that it splits at."""
    parts = one_line(text).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(tuple("=+-@")) else part for part in parts)


def _ranked_by(board: Board) -> str:
    return "equal_epochs_fom" if board.at_equal_epochs else "fom"


def _row(board: Board, entry: Entry) -> dict[str, Any]:
    summary = entry.summary.as_json()
    row: dict[str, Any] = summary | summary["layout"]
    row |= {
        "place": entry.place,
        "shards": "x".join(map(str, entry.summary.layout.shards)),
        "within_noise_of": " ".join(map(str, entry.within_noise_of)),
        "ranked_apart": int(board.apart),
        "path": entry.path,
        "hardware": entry.hardware,
        "ranked_by": _ranked_by(board),
        "audit": entry.audit.label if entry.audit else None,
    }
    row["fom_low"], row["fom_high"] = summary["fom_interval"]
    row["epoch_time_low"], row["epoch_time_high"] = summary["epoch_time_interval"]
    if equal := entry.equal_epochs:
        row["equal_epochs"] = equal.epochs
        row["equal_epochs_fom"] = equal.fom.value
        row["equal_epochs_fom_low"], row["equal_epochs_fom_high"] = equal.fom.interval
    return row


def as_csv(leaderboard: Leaderboard) -> str:
    rows = [_row(board, entry) for board in leaderboard.boards for entry in board.entries]
    rows += [{"path": one.path, "reason": " | ".join(one.reasons)} for one in leaderboard.unranked]
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore")
    writer.writeheader()
    for row in rows:
        cells = {key: text_cell(value) if isinstance(value, str) else value for key, value in row.items()}
        writer.writerow(cells | {"format_version": FORMAT_VERSION})
    return text.getvalue()


def _entry(entry: Entry) -> dict[str, Any]:
    return {
        "place": entry.place,
        "within_noise_of": entry.within_noise_of,
        "path": entry.path,
        "summary": entry.summary.as_json(),
        "hardware": entry.hardware,
        "equal_epochs": entry.equal_epochs.as_json() if entry.equal_epochs else None,
        "audit": entry.audit.label if entry.audit else None,
        "page": entry.page,
    }


def _board(board: Board) -> dict[str, Any]:
    return {
        "problem": board.problem,
        "division": board.division,
        "apart": board.apart,
        "ranked_by": _ranked_by(board),
        "global_batch_size": board.global_batch_size,
        "entries": [_entry(entry) for entry in board.entries],
    }


def _throughput_board(leaderboard: Leaderboard, board: ThroughputBoard) -> dict[str, Any]:
    content = board.as_json()
    for entry in content["entries"]:
        more = leaderboard.throughput_entries[entry["path"]]
        entry |= {"audit": more.audit.label if more.audit else None, "page": more.page}
    return content


def as_json(leaderboard: Leaderboard) -> str:
    content = {
        "format_version": FORMAT_VERSION,
        "boards": [_board(board) for board in leaderboard.boards],
        "throughput_boards": [
            _throughput_board(leaderboard, board) for board in leaderboard.throughput_boards
        ],
        "studies": [asdict(study) for study in leaderboard.studies],
        "unranked": [asdict(one) for one in leaderboard.unranked],
    }
    return json.dumps(content, indent=1) + "\n"
