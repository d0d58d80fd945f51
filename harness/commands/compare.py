"""`harness compare`: two or more results side by side, or a system's campaigns by date."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fractalbench.harness.commands import flags
from fractalbench.harness.commands.gate_flags import BASELINES_EPOCHS, epoch_count
from fractalbench.harness.report.compared import Compared
from fractalbench.harness.report.figures import save
from fractalbench.harness.report.history import (
    History,
    find_campaigns,
    find_histories,
    holds_logs,
    throughput_by_date,
    throughput_table,
)
from fractalbench.harness.report.names import FileNames
from fractalbench.harness.report.side_by_side import side_by_side
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import one_line
from fractalbench.reference.runtime.errors import InputError

FORMAT_VERSION = 1


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument(
        "paths",
        type=flags.path,
        nargs="+",
        metavar="PATH",
        help="results, of which the first is the baseline; or one submitter's folder, for its history",
    )
    command.add_argument(
        "--equal-epochs",
        type=epoch_count,
        nargs="?",
        const=BASELINES_EPOCHS,
        metavar="E",
        help="insist on the FOM at equal epochs, and give it at E; default: the baseline's, or pooled",
    )
    command.add_argument("--format", choices=("text", "json"), default="text")
    command.add_argument(
        "--out",
        type=flags.path,
        default=Path("report"),
        metavar="DIR",
        help="for the plots of a history; default: report",
    )


def _print_json(content: Mapping[str, Any]) -> None:
    print(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1))


def _save_plots(histories: Sequence[History], out: Path) -> list[Path]:
    names = FileNames()
    saved = []
    for history in histories:
        latest = history.latest
        name = names.take("history", latest.submitter, latest.system, latest.problem)
        saved.append(save(history.plot(), out / f"{name}.png"))
    return saved


def _history(folder: Path, epochs: float | None, out: Path, as_json: bool) -> int:
    if holds_logs(folder):
        raise InputError(f"{folder} is one result. Name a second, or its submitter's folder for its history.")
    # A system's description is that of its latest campaign, so only the logs can say what changed.
    results = [Compared.read(path, with_description=False) for path in find_campaigns(folder)]
    if not results:
        raise InputError(f"{folder} holds no campaign. Name a submitter's folder, such as results/local.")
    histories = find_histories(results, epochs)
    plots = _save_plots(histories, out)
    throughput = throughput_by_date(results)
    left_out = [result for result in results if result.flaw]
    if as_json:
        _print_json(
            {
                "histories": [
                    {"plot": str(plot), "campaigns": history.as_json()}
                    for history, plot in zip(histories, plots, strict=True)
                ],
                "throughput": [{"path": str(path), "throughput": one.as_json()} for path, one in throughput],
                "left_out": [{"path": str(result.path), "reason": result.flaw} for result in left_out],
            }
        )
    else:
        for history in histories:
            history.say()
        if throughput:
            throughput_table(throughput).say("throughput results")
        for result in left_out:
            console.say(one_line(f"left out: {result.path}: {result.flaw}"))
        for plot in plots:
            console.say(f"Wrote {plot}")
    return 0 if histories or throughput else 1


def _side_by_side(paths: Sequence[Path], epochs: float | None, as_json: bool) -> int:
    for path in paths:
        if not holds_logs(path):
            raise InputError(f"{path} holds no logs. Name results, or only one folder for its history.")
    results = [Compared.read(path, with_description=True) for path in paths]
    compared = side_by_side(results, epochs or None, needs_equal_epochs=epochs is not None)
    if as_json:
        _print_json(compared.as_json())
    else:
        compared.say()
    return 0


def main(arguments: Namespace) -> int:
    for path in arguments.paths:
        if not path.is_dir():
            raise InputError(f"{path} is no folder. Name results, such as results/local/results/SYSTEM/tiny.")
    as_json = arguments.format == "json"
    if len(arguments.paths) == 1:
        return _history(arguments.paths[0], arguments.equal_epochs, arguments.out, as_json)
    return _side_by_side(arguments.paths, arguments.equal_epochs, as_json)
