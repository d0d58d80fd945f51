"""`harness check`: the compliance checker."""

from argparse import ArgumentParser, Namespace

from fractalbench.harness.commands import flags
from fractalbench.harness.commands.gate_flags import add_gates, read_gates
from fractalbench.harness.compliance.checker import check_paths
from fractalbench.harness.compliance.formats import FORMATS


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("paths", type=flags.path, nargs="+", metavar="PATH")
    command.add_argument("--format", choices=list(FORMATS), default="text")
    add_gates(command)


def main(arguments: Namespace) -> int:
    acceptance = read_gates(arguments)
    judgements = [acceptance.judge(verdict) for verdict in check_paths(arguments.paths)]
    print(FORMATS[arguments.format](judgements))
    return 0 if all(judgement.verdict.passed for judgement in judgements) else 1
