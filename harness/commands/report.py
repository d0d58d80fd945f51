"""`harness report`: leaderboards and scaling plots for a tree of results."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.compliance.checker import check_paths
from fractalbench.harness.report import pages, tables
from fractalbench.harness.report.leaderboard import Leaderboard
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import one_line
from fractalbench.reference.runtime import atomic


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("paths", type=flags.path, nargs="+", metavar="PATH")
    command.add_argument(
        "--out", type=flags.path, default=Path("report"), metavar="DIR", help="default: report"
    )


def main(arguments: Namespace) -> int:
    leaderboard = Leaderboard.of(check_paths(arguments.paths))
    contents = {
        "leaderboard.html": pages.leaderboard_page(leaderboard),
        # With a byte-order mark, without which Excel garbles accents.
        "leaderboard.csv": tables.as_csv(leaderboard).encode("utf-8-sig"),
        "leaderboard.json": tables.as_json(leaderboard).encode(),
    }
    # Before anything is printed, since `| head` ends the command.
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        atomic.write_bytes(arguments.out / name, content)

    for board in leaderboard.boards:
        console.say_titled_table(board.title, tables.BOARD, map(tables.board_row, board.entries))
    for study in leaderboard.studies:
        console.say_titled_table(tables.study_title(study), tables.STUDY, tables.study_rows(study))
    for one in leaderboard.unranked:
        console.say("\n  ".join(map(one_line, [f"not ranked: {one.path}", *one.reasons])))
    for name in contents:
        console.say(f"Wrote {arguments.out / name}")
    return 0 if leaderboard.boards else 1
