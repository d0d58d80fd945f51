"""Results as rows of text, for the terminal and the pages alike, and as CSV and JSON."""

import csv
import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fractalbench.harness.report.leaderboard import Entry, Leaderboard
from fractalbench.harness.report.studies import Study
from fractalbench.harness.terminal.text import counted, figure, metric, one_line, size, spans

FORMAT_VERSION = 1
BOARD = (
    "place",
    "submitter",
    "system",
    "FOM (1/Ms)",
    "within noise of",
    "time (s)",
    "energy",
    "epochs",
    "step (ms)",
    "ranks",
    "batch",
)
RUNS = ("run", "seed", "status", "epochs", "Dice", "time (s)")
STUDY = ("ranks", "FOM (1/Ms)", "efficiency", "step (ms)", "step efficiency", "epochs", "shards", "batch")
_NAMES = ("problem", "division", "submitter", "system", "implementation", "convergence")
_NUMBERS = (
    "fom",
    "time_to_train_s",
    "measured_time_s",
    "energy_j",
    "epochs",
    "spread",
    "step_time_s",
    "voxels_per_s",
    "flops_per_s",
)
_LAYOUT = ("nodes", "ranks", "replicas", "global_batch_size")

Summary = Mapping[str, Any]


def _milliseconds(seconds: float | None) -> str:
    return f"{1000 * seconds:.1f}" if seconds else ""


def board_row(entry: Entry) -> list[str]:
    summary = entry.summary
    return [
        str(entry.place),
        one_line(summary["submitter"]),
        one_line(summary["system"]),
        figure(summary["fom"]),
        spans(entry.within_noise_of),
        f"{summary['time_to_train_s']:.3f}",
        metric(summary["energy_j"], "J") if summary["energy_j"] else "",
        f"{summary['epochs']:.2f}",
        _milliseconds(summary["step_time_s"]),
        str(summary["layout"]["ranks"]),
        str(summary["layout"]["global_batch_size"]),
    ]


def study_title(study: Study) -> str:
    what = f"{study.scaling} scaling of {study.problem}, {study.division} division"
    return one_line(f"{study.submitter}, {study.name}: {what}")


def study_rows(study: Study) -> list[list[str]]:
    return [
        [
            str(point.ranks),
            figure(point.fom),
            f"{point.fom_efficiency:.0%}",
            _milliseconds(point.step_time_s),
            f"{point.step_efficiency:.0%}" if point.step_efficiency else "",
            f"{point.epochs:.2f}",
            "x".join(map(str, point.shards)),
            str(point.global_batch_size),
        ]
        for point in study.points
    ]


def run_rows(summary: Summary) -> list[list[str]]:
    return [
        [
            str(number),
            str(run["seed"]),
            run["status"] + (f", in {counted(run['segments'], 'segment')}" if run["segments"] > 1 else ""),
            str(run["epochs"]),
            "" if run["dice"] is None else f"{run['dice']:.4f}",
            f"{run['time_to_train_s']:.3f}",
        ]
        for number, run in enumerate(summary["runs"])
    ]


def interval(summary: Summary) -> str:
    low, high = summary["fom_interval"]
    return f"95% interval {figure(low)} to {figure(high) if high else 'unbounded'}"


def facts(summary: Summary) -> list[tuple[str, str]]:
    """What stands beside a FOM."""
    if summary["fom"] is None:
        return []
    time = f"{summary['time_to_train_s']:.3f} s, spread {summary['spread']:.1%}"
    if summary["time_to_train_s"] != summary["measured_time_s"]:
        time += f" (measured {summary['measured_time_s']:.3f} s, scaled to the reference's epochs)"
    rows = [("time to train", time)]
    if summary["energy_j"]:
        rows.append(("energy", metric(summary["energy_j"], "J")))
    rows.append(("epochs", f"{summary['epochs']:.2f}, convergence {summary['convergence']}"))
    if summary["step_time_s"]:
        rates = f"{metric(summary['voxels_per_s'], 'voxels/s')}, {metric(summary['flops_per_s'], 'FLOP/s')}"
        rows.append(("step", f"{_milliseconds(summary['step_time_s'])} ms, {rates}"))
    if peak := summary["peak_memory"]:
        on_device = (
            f"{size(peak['accelerator_bytes'])} on an accelerator, " if peak["accelerator_bytes"] else ""
        )
        rows.append(("peak memory", f"{on_device}{size(peak['host_bytes'])} on the host, for a rank"))
    if (slowest := summary["slowest_rank"]) and summary["layout"]["ranks"] > 1:
        text = f"{slowest['rank']} on {one_line(slowest['host'])}, {slowest['excess']:+.1%} on the median"
        rows.append(("slowest rank", text))
    return rows


def _cell(text: str) -> str:
    """A spreadsheet would run text that starts like a formula, also after a semicolon that it splits at."""
    parts = one_line(text).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(tuple("=+-@")) else part for part in parts)


def as_csv(leaderboard: Leaderboard) -> str:
    text = io.StringIO()
    columns = ["place", *_NAMES, *_NUMBERS, "fom_low", "fom_high", *_LAYOUT, "shards", "within_noise_of"]
    writer = csv.DictWriter(text, [*columns, "ranked_apart", "path", "reason", "format_version"])
    writer.writeheader()
    version = {"format_version": FORMAT_VERSION}
    for board in leaderboard.boards:
        for entry in board.entries:
            summary, layout = entry.summary, entry.summary["layout"]
            writer.writerow(
                {"place": entry.place, "path": _cell(entry.path), "ranked_apart": int(board.apart)}
                | {key: _cell(summary[key]) for key in _NAMES}
                | {key: summary[key] for key in _NUMBERS}
                | {key: layout[key] for key in _LAYOUT}
                | dict(zip(("fom_low", "fom_high"), summary["fom_interval"], strict=True))
                | {"shards": "x".join(map(str, layout["shards"]))}
                | {"within_noise_of": " ".join(map(str, entry.within_noise_of))}
                | version
            )
    for one in leaderboard.unranked:
        writer.writerow({"path": _cell(one.path), "reason": _cell(" | ".join(one.reasons))} | version)
    return text.getvalue()


def as_json(leaderboard: Leaderboard) -> str:
    return json.dumps({"format_version": FORMAT_VERSION} | asdict(leaderboard), indent=1) + "\n"
