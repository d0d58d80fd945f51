"""The command line."""

import argparse
import importlib
import io
import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.terminal.text import printable
from fractalbench.reference.runtime import stop
from fractalbench.reference.runtime.errors import BenchmarkError, describe

_EPILOG = """\
exit status:
  0  success
  1  the work was done and the answer is no: not compliant, target missed, unhealthy
  2  bad input or usage
  3  the run or the machine failed
  75 stopped on a signal, ready to continue"""


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 1500 or 1.5e3")


def _per_cent(text: str) -> float:
    # 0.05 might be meant as a fraction, so the sign is needed.
    with suppress(ValueError):
        if text.endswith("%") and 0 <= float(text[:-1]) < 100:
            return float(text[:-1])
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage below 100, such as 5%")


def _add_acceptance(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("acceptance testing")
    flags.add_argument("--min-fom", type=_positive, metavar="FOM", help="exit with 1 below this FOM")
    flags.add_argument("--baseline", type=_path, metavar="RESULT_DIR", help="or below this earlier result's")
    flags.add_argument("--tolerance", type=_per_cent, metavar="N%", help="by more than this; default: 5%%")


def _add_settings(command: argparse.ArgumentParser) -> None:
    command.add_argument("--problem", choices=list(rules.problems()), help="the settings to start from")
    command.add_argument(
        "-c", "--config", type=_path, action="append", default=[], metavar="FILE",
        help="a settings file; later files override earlier ones, and flags override files",
    )  # fmt: skip
    command.add_argument("--no-strict", action="store_true", help="only warn of unknown keys")
    flags = command.add_argument_group("settings")
    for key, member in rules.schema("run")["properties"].items():
        flags.add_argument(
            *dict.fromkeys((f"--{key.replace('_', '-')}", f"--{key}")),
            dest=f"setting:{key}",
            nargs="*" if member["type"] == "boolean" else "+",
            metavar="|".join(member.get("enum", "X")),
            help=member.get("description", argparse.SUPPRESS),
        )


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="harness",
        description="fractalbench: train a 3D U-Net on fractal volumes, and score the time it takes.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    top.add_argument("--version", action="store_true", help="print the version")
    commands = top.add_subparsers(metavar="COMMAND")

    def command(name: str, text: str, *aliases: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, aliases=aliases, allow_abbrev=False)
        added.set_defaults(command=name)
        return added

    def with_system(added: argparse.ArgumentParser) -> argparse.ArgumentParser:
        added.add_argument("system", type=_path, metavar="system.yml")
        added.add_argument(
            "--results", type=_path, default=Path("results"), metavar="DIR", help="default: results"
        )
        return added

    run = with_system(command("run", "train every seed to the target, then score and check the result"))
    run.add_argument("--dry-run", action="store_true", help="print the plan and stop")
    run.add_argument("--new", action="store_true", help="move an earlier campaign aside and measure afresh")
    run.add_argument("--point", type=int, metavar="RANKS", help="run only this point of a study")
    _add_acceptance(run)
    run.add_argument("--relay", help=argparse.SUPPRESS)  # Given by the batch script.
    with_system(command("validate", "check a system file and print the plan"))
    doctor = command("doctor", "check the machine's health through the real launcher and container")
    doctor.add_argument("system", type=_path, metavar="system.yml")
    init = command("init", "measure this machine and write a commented system file")
    init.add_argument("file", type=_path, nargs="?", default=Path("system.yml"), metavar="FILE")
    init.add_argument(
        "--from", dest="source", type=_path, metavar="X.json", help="import an MLPerf system description"
    )

    check = command("check", "check logs, results or a tree of submissions against the rules")
    check.add_argument("paths", type=_path, nargs="+", metavar="PATH")
    check.add_argument("--format", choices=["text", "json", "junit"], default="text")
    _add_acceptance(check)
    report = command("report", "rank a tree of results, and plot its scaling studies")
    report.add_argument("paths", type=_path, nargs="+", metavar="PATH")
    report.add_argument("--out", type=_path, default=Path("report"), metavar="DIR", help="default: report")
    audit = command("audit", "re-derive a result's claims with the reference")
    audit.add_argument("result", type=_path, metavar="RESULT_DIR")
    audit.add_argument(
        "--rerun", type=int, choices=range(rules.RUNS), metavar="RUN", help="also retrain this run"
    )
    audit.add_argument(
        "--system", type=_path, metavar="FILE", help="your own system file, for its ranks and shards"
    )
    calibrate = command("calibrate", "print reference convergence points from finished runs")
    calibrate.add_argument("paths", type=_path, nargs="+", metavar="RESULT_DIR")

    _add_settings(command("generate", "make a data set and print its digest", "generate_fractals"))
    train = command("train", "one unscored training, or a sweep", "benchmark")
    train.add_argument("--ranks", type=int, metavar="N", help="local ranks to start")
    train.add_argument(
        "--run-dir", type=_path, metavar="DIR", help="use this folder, and continue the run in it"
    )
    train.add_argument(
        "--restart", action="store_true", help="require that --run-dir holds a run to continue"
    )
    _add_settings(train)
    show = command("show", "draw the categories, a volume, and slices of its image, mask and prediction")
    show.add_argument(
        "--run-dir", type=_path, metavar="DIR", help="a run of `harness train`, for its prediction"
    )
    show.add_argument("--volume", type=int, metavar="N", help="default: the first validation volume")
    show.add_argument("--out", type=_path, default=Path("pictures"), metavar="DIR", help="default: pictures")
    _add_settings(show)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    top = parser()
    arguments = top.parse_args(argv)
    if arguments.version:
        from importlib.metadata import version

        print(f"fractalbench {version('fractalbench')}, rules {rules.VERSION}")
        return 0
    if "command" not in arguments:
        top.error("name a command")
    try:
        status: int = importlib.import_module(f"fractalbench.harness.commands.{arguments.command}").main(
            arguments
        )
    except KeyboardInterrupt:
        return stop.EXIT_STATUS
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BenchmarkError.status
    except (BenchmarkError, OSError) as error:
        print(f"error: {printable(describe(error))}", file=sys.stderr)
        return error.status if isinstance(error, BenchmarkError) else BenchmarkError.status
    return status
