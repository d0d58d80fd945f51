"""`harness report`: leaderboards and scaling plots for a tree of results."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.compliance.audited import mark_audited
from fractalbench.harness.compliance.checker import check_paths
from fractalbench.harness.report import tables
from fractalbench.harness.report.leaderboard import Leaderboard
from fractalbench.harness.report.publish import write_report
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import one_line


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("paths", type=flags.path, nargs="+", metavar="PATH")
    command.add_argument(
        "--out", type=flags.path, default=Path("report"), metavar="DIR", help="default: report"
    )
    command.add_argument(
        "--equal-epochs",
        action="store_true",
        help="rank closed results by the FOM at equal epochs, each global batch apart",
    )
    command.add_argument(
        "--audits",
        type=flags.path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="verdicts that `harness audit --out` wrote, to mark results as audited",
    )


def main(arguments: Namespace) -> int:
    verdicts = check_paths(arguments.paths)
    for warning in mark_audited(verdicts, arguments.audits):
        console.warn(warning)
    leaderboard = Leaderboard.of(verdicts, at_equal_epochs=arguments.equal_epochs)
    # Before anything is printed, since `| head` ends the command.
    written = write_report(leaderboard, arguments.out)

    for board in leaderboard.boards:
        tables.board_table(board).say(board.title)
        if arguments.equal_epochs and (reason := board.unequal_epochs):
            console.say(f"This board is ranked by the FOM itself: {reason}.\n")
    for throughput in leaderboard.throughput_boards:
        tables.throughput_table(leaderboard, throughput).say(throughput.title)
    for study in leaderboard.studies:
        tables.study_table(study).say(tables.study_title(study))
    for one in leaderboard.unranked:
        console.say("\n  ".join(map(one_line, [f"not ranked: {one.path}", *one.reasons])))
    for path in written:
        console.say(f"Wrote {path}")
    return 0 if leaderboard.boards or leaderboard.throughput_boards else 1
