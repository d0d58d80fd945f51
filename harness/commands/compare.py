"""`harness compare`: two or more results side by side, or a system's campaigns by date."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.commands.gate_flags import BASELINES_EPOCHS, epoch_count
from fractalbench.harness.report.chronicle import Chronicle, write_chronicle
from fractalbench.harness.report.side_by_side import SideBySide, ThroughputSideBySide, side_by_side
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


def main(arguments: Namespace) -> int:
    paths = arguments.paths
    for path in paths:
        if not path.is_dir():
            raise InputError(f"{path} is no folder. Name results, such as results/local/results/SYSTEM/tiny.")
    epochs = None if arguments.equal_epochs == BASELINES_EPOCHS else arguments.equal_epochs
    found: Chronicle | SideBySide | ThroughputSideBySide
    if len(paths) == 1:
        found = write_chronicle(paths[0], epochs, arguments.out)
    else:
        found = side_by_side(paths, epochs, needs_equal_epochs=arguments.equal_epochs is not None)

    if arguments.format == "json":
        print(json.dumps({"format_version": FORMAT_VERSION, **found.as_json()}, indent=1))
    else:
        found.say()
    return 1 if isinstance(found, Chronicle) and found.is_empty else 0
