"""The flags of acceptance testing, which `run` and `check` share."""

from argparse import ArgumentParser, Namespace

from fractalbench.harness.commands.flags import path, per_cent, positive_number
from fractalbench.harness.compliance.acceptance import Acceptance


def add_gates(command: ArgumentParser) -> None:
    flags = command.add_argument_group("acceptance testing")
    flags.add_argument("--min-fom", type=positive_number, metavar="FOM", help="exit with 1 below this FOM")
    flags.add_argument("--baseline", type=path, metavar="RESULT_DIR", help="or below this earlier result's")
    flags.add_argument("--tolerance", type=per_cent, metavar="N%", help="by more than this; default: 5%%")


def read_gates(arguments: Namespace) -> Acceptance:
    return Acceptance.of(arguments.min_fom, arguments.baseline, arguments.tolerance)


def gate_argv(arguments: Namespace) -> list[str]:
    """The same gates, for a command that runs later and perhaps elsewhere."""
    options = {
        "--min-fom": arguments.min_fom,
        "--baseline": arguments.baseline and arguments.baseline.absolute(),
        "--tolerance": None if arguments.tolerance is None else f"{arguments.tolerance}%",
    }
    return [f"{name}={value}" for name, value in options.items() if value is not None]
