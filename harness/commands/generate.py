"""`harness generate`: the data set alone."""

from argparse import ArgumentParser, Namespace

from fractalbench.harness.commands.setting_flags import add_settings, read_request
from fractalbench.harness.launch.joined import own_rank
from fractalbench.harness.runs.generation import generate


def add_arguments(command: ArgumentParser) -> None:
    add_settings(command)


def main(arguments: Namespace) -> int:
    rank = own_rank()
    return generate(read_request(arguments, quiet=rank.index > 0), rank)
