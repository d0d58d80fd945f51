"""`harness doctor`: a short health check through the real launcher and container."""

import os
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.config.faults import refusal
from fractalbench.harness.doctor import formats, submission
from fractalbench.harness.doctor.examination import examine
from fractalbench.harness.doctor.health import Floors
from fractalbench.harness.planning import plan
from fractalbench.harness.planning.runnable import read_systems
from fractalbench.harness.runs import on_system
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.stop import EXIT_STATUS


def _longest_time(text: str) -> float:
    if seconds := flags.duration(text):
        return seconds
    raise ArgumentTypeError(f"{text!r} is a limit that nothing can keep. Give a time such as 20us")


_FLOORS = (
    ("--max-step-time", _longest_time, "TIME", "of the convolution step on any rank, such as 12ms"),
    ("--max-latency", _longest_time, "TIME", "between nodes, such as 20us"),
    ("--min-network", flags.rate, "RATE", "that each node sends, such as 20GB/s"),
    ("--min-storage", flags.rate, "RATE", "that each node reads, such as 1GB/s"),
)


def add_arguments(command: ArgumentParser) -> None:
    flags.add_system(command)
    command.add_argument(
        "--format",
        choices=list(formats.FORMATS),
        help="default: text, or json with --out; exclude is only the list of bad nodes",
    )
    command.add_argument(
        "--out", type=flags.path, metavar="FILE", help="write the report there, and print it as text"
    )
    command.add_argument(
        "--wait", action="store_true", help="follow a batch job to its end, and exit with its status"
    )
    command.add_argument(
        "--dry-run", action="store_true", help="print the batch script or launch line, and stop"
    )
    floors = command.add_argument_group("floors, each in place of the comparison with the median")
    for flag, parse, metavar, text in _FLOORS:
        floors.add_argument(flag, type=parse, metavar=metavar, help=text)
    command.add_argument("--relay", help=SUPPRESS)


def _require_place_for(out: Path, system_file: Path) -> None:
    """Before the work, so that it is not lost."""
    folder = out.absolute().parent
    if out.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--out {out} cannot be written. Name a file in a folder that exists.")
    if out.exists() and out.samefile(system_file):
        raise InputError(f"--out {out} is the system file. Name another.")


def main(arguments: Namespace) -> int:
    system = read_systems(arguments.system)[-1]
    if not arguments.dry_run and (faults := list(plan.missing_software(system))):
        raise refusal(faults)
    out = arguments.out
    if out:
        _require_place_for(out, arguments.system)
    chosen = arguments.format or ("json" if out else "text")
    floors = Floors(
        max_step_s=arguments.max_step_time,
        max_latency_s=arguments.max_latency,
        min_network_bytes_per_s=arguments.min_network,
        min_storage_bytes_per_s=arguments.min_storage,
    )
    if arguments.dry_run:
        job, _ = submission.batch_job(system, arguments.system, floors, chosen, out)
        on_system.show_launch(job, is_submitted=on_system.must_submit(system, arguments.relay))
        return 0
    # Progress must not end up in a report that a program reads.
    prints_for_program = chosen != "text" and not out
    progress_stream = sys.stderr if prints_for_program else sys.stdout

    if on_system.must_submit(system, arguments.relay):
        job, saved_in = submission.batch_job(system, arguments.system, floors, chosen, out)
        with redirect_stdout(progress_stream):
            status, saved = submission.submit(job, saved_in, arguments.wait)
        if saved and prints_for_program:
            print(saved, end="")
        return status

    with redirect_stdout(progress_stream):
        report = examine(system, floors, arguments.system, arguments.relay)
    if report is None:
        return EXIT_STATUS
    if out:
        atomic.write_bytes(out, f"{formats.FORMATS[chosen](report)}\n".encode())
    print(formats.FORMATS["text" if out else chosen](report))
    return 0 if report.passed else 1
