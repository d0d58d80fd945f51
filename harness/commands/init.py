"""`harness init`: a commented system file, from this machine or from an MLPerf system description."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.planning.first_file import first_file, measure_machine, read_description
from fractalbench.harness.planning.runnable import parse_systems
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("file", type=flags.path, nargs="?", default=Path("system.yml"), metavar="FILE")
    command.add_argument(
        "--from", dest="source", type=flags.path, metavar="X.json", help="import an MLPerf system description"
    )


def main(arguments: Namespace) -> int:
    path: Path = arguments.file
    if path.exists():
        raise InputError(f"{path} exists, and is not overwritten. Name another file.")
    file = first_file(read_description(arguments.source) if arguments.source else measure_machine())
    atomic.write_bytes(path, file.text.encode())
    console.say(f"Wrote {path}.")
    for warning in file.warnings:
        console.warn(warning)
    try:
        parse_systems(file.text, str(path))
    except InputError as error:
        console.warn(f"it needs your attention:\n{error}")
    return 0
