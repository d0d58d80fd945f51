"""Data sets alone, for `harness generate`."""

from pathlib import Path

from fractalbench.harness.config import layers
from fractalbench.harness.config.settings import Places
from fractalbench.harness.launch.joined import follow
from fractalbench.harness.planning.runnable import checked_settings
from fractalbench.harness.runs import local
from fractalbench.harness.runs.scratch import scratch_folder, writable
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.stop import EXIT_STATUS


def generate(request: layers.Request, rank: Rank) -> int:
    """Each data set that the request's runs need, once. Returns the exit status."""
    wanted = {}
    for choice in request.choices:
        settings = checked_settings(layers.base_problem(request.problem, choice), choice, ranks=None)
        places = Places.of(layers.values(choice))
        wanted[places.data(settings)] = (settings, places)

    # The folder of the data is the one that all nodes surely see. If it is read-only, they only verify it.
    shared = writable(local.first_places(request).dataset_dir, Path.cwd())
    if rank.index:
        follow(shared, rank)
        return 0
    with local.leading(shared, rank) as ranks, scratch_folder("generate", shared) as scratch:
        runner = ranks.runner(scratch)
        for data, (settings, places) in wanted.items():
            outcome = runner.generate(ranks.work(settings, places, rank.size))
            console.say(f"{data.path}: {outcome.message}")
            if outcome.status == "stopped":
                return EXIT_STATUS
    return 0
