"""`harness run`: a campaign from its system file to its figure of merit, or one for each point of a study."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from fractalbench.harness.campaign.conduct import conduct, show_launches
from fractalbench.harness.campaign.request import RunRequest
from fractalbench.harness.commands import flags
from fractalbench.harness.commands.gate_flags import add_gates, gate_argv, read_gates
from fractalbench.harness.commands.validate import validate


def add_arguments(command: ArgumentParser) -> None:
    flags.add_system(command)
    flags.add_results(command)
    command.add_argument(
        "--dry-run", action="store_true", help="print the plan, and the batch script or launch line, and stop"
    )
    command.add_argument(
        "--new", action="store_true", help="move an earlier campaign aside and measure afresh"
    )
    command.add_argument(
        "--wait", action="store_true", help="follow the batch job, and exit with the campaign's status"
    )
    command.add_argument("--point", type=int, metavar="RANKS", help="run only this point of a study")
    add_gates(command)
    command.add_argument("--relay", help=SUPPRESS)  # Given by the batch script.


def main(arguments: Namespace) -> int:
    acceptance = read_gates(arguments)
    request = RunRequest(
        system_file=arguments.system,
        results=arguments.results,
        point=arguments.point,
        acceptance=acceptance,
        gate_flags=gate_argv(arguments, acceptance),
        baseline=arguments.baseline,
        is_new=arguments.new,
        waits=arguments.wait,
        relay=arguments.relay,
    )
    systems = request.systems()
    validate(systems, request.results, starting_here=not arguments.dry_run)
    if arguments.dry_run:
        show_launches(systems, request)
        return 0
    return conduct(systems, request)
