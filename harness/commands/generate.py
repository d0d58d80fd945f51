"""`harness generate`: the data set alone."""

from argparse import ArgumentParser, Namespace

from fractalbench.harness.commands.setting_flags import add_settings, read_request
from fractalbench.harness.config import layers
from fractalbench.harness.config.settings import Places
from fractalbench.harness.launch.joined import follow
from fractalbench.harness.planning.runnable import checked_settings
from fractalbench.harness.runs import unscored
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime.stop import EXIT_STATUS


def add_arguments(command: ArgumentParser) -> None:
    add_settings(command)


def main(arguments: Namespace) -> int:
    rank, request = unscored.own_rank(), read_request(arguments)
    wanted = {}
    for choice in request.choices:
        settings = checked_settings(layers.base_problem(request.problem, choice), choice, ranks=None)
        places = Places.of(layers.values(choice))
        wanted[places.data(settings)] = (settings, places)
    meeting = unscored.first_places(request).dataset_dir
    if rank.index:
        follow(meeting, rank)
        return 0
    for note in request.notes:
        console.warn(note)
    with unscored.leading(meeting, rank) as runner:
        for folder, (settings, places) in wanted.items():
            outcome = runner.generate(settings, places, rank.size)
            console.say(f"{folder.path}: {outcome.message}")
            if outcome.status == "stopped":
                return EXIT_STATUS
    return 0
