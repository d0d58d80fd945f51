"""`harness project`: estimated times and score of the machine of a system file. Starts no rank."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.planning.runnable import read_systems
from fractalbench.harness.projection import printing, projection
from fractalbench.harness.projection.projection import ProjectionRequest
from fractalbench.harness.projection.sources import GivenRates, read_sources

_DEFAULT_PLOT = Path("projection.png")


def _picture(text: str) -> Path:
    if flags.path(text).suffix[1:].lower() not in printing.PLOT_FORMATS:
        raise ArgumentTypeError(f"{text!r} does not end in .{', .'.join(printing.PLOT_FORMATS)}")
    return flags.path(text)


def _moderate_number(text: str) -> float:
    """No product of these and a problem's counts can overflow."""
    if not 1e-6 <= (number := flags.positive_number(text)) <= 1e9:
        raise ArgumentTypeError(f"{text!r} is not between 1e-6 and 1e9")
    return number


def add_arguments(command: ArgumentParser) -> None:
    flags.add_system(command)
    command.add_argument(
        "--from",
        dest="sources",
        type=flags.path,
        action="append",
        default=[],
        metavar="PATH",
        help="a result's folder, a saved trial or the doctor's JSON; may be repeated",
    )
    command.add_argument(
        "--tflops", type=_moderate_number, metavar="X", help="that one rank sustains in a step"
    )
    command.add_argument(
        "--network", type=flags.rate, metavar="RATE", help="of a node, each way, such as 25GB/s"
    )
    command.add_argument("--latency", type=flags.duration, metavar="TIME", help="between nodes, such as 5us")
    command.add_argument(
        "--intra-node", type=flags.rate, metavar="RATE", help="of a rank, to others in its node"
    )
    command.add_argument("--intra-node-latency", type=flags.duration, metavar="TIME", help="inside a node")
    command.add_argument("--storage", type=flags.rate, metavar="RATE", help="for all nodes together")
    command.add_argument("--epochs", type=_moderate_number, metavar="E", help="that a run needs")
    command.add_argument(
        "--plot", type=_picture, metavar="FILE", help=f"default for a study: {_DEFAULT_PLOT}"
    )
    command.add_argument("--format", choices=("text", "json"), default="text")


def main(arguments: Namespace) -> int:
    systems = read_systems(arguments.system)
    rates = GivenRates(
        network_bytes_per_s=arguments.network,
        latency_s=arguments.latency,
        intra_node_bytes_per_s=arguments.intra_node,
        intra_node_latency_s=arguments.intra_node_latency,
        storage_bytes_per_s=arguments.storage,
    )
    request = ProjectionRequest(read_sources(arguments.sources), rates, arguments.tflops, arguments.epochs)
    projections = [projection.project(system, request) for system in systems]
    if arguments.format == "json":
        print(json.dumps(projection.as_json(projections, request), indent=1))
    else:
        printing.say_projections(projections, projection.assumptions(projections, request))
    if plot := arguments.plot or (systems[0].study and _DEFAULT_PLOT):
        printing.save_plot(projections, plot)
        print(f"The plot is in {plot}", file=sys.stderr)
    return 0
