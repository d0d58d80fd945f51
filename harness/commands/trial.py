"""`harness trial`: a minute of unscored training through the real launcher, container and data."""

import json
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import AbstractContextManager, nullcontext, redirect_stdout

from fractalbench.harness.commands import flags
from fractalbench.harness.config.system import System
from fractalbench.harness.runs import on_system
from fractalbench.harness.terminal import console
from fractalbench.harness.trial import running, submission
from fractalbench.harness.trial.printing import say_trial
from fractalbench.harness.trial.record import Trial, require_place_for
from fractalbench.harness.trial.running import TrialRequest
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.stop import EXIT_STATUS


def add_arguments(command: ArgumentParser) -> None:
    count = flags.positive_count
    flags.add_system(command)
    command.add_argument(
        "--steps", type=count, metavar="N", help="default: an epoch's, or a minute's if fewer"
    )
    command.add_argument("--layouts", type=count, metavar="N", help="time the best N layouts, and rank them")
    command.add_argument(
        "--one-rank", action="store_true", help="run one interior rank here, with its communication skipped"
    )
    command.add_argument("--input", choices=("dense", "sparse"), help="sparse spares the dense files")
    command.add_argument("--point", type=count, metavar="RANKS", help="of a study; default: the largest")
    command.add_argument(
        "--max-epoch-time",
        type=flags.positive_number,
        metavar="S",
        help="exit with 1 if an epoch takes longer",
    )
    command.add_argument("--format", choices=("text", "json"), default="text")
    command.add_argument(
        "--out", "--save", type=flags.path, metavar="FILE", help="the JSON, for `harness project --from`"
    )
    command.add_argument("--wait", action="store_true", help="follow a batch job, and exit with its status")
    command.add_argument(
        "--dry-run", action="store_true", help="print the batch script or launch line, and stop"
    )
    command.add_argument("--relay", help=SUPPRESS)  # Given by the batch script.


def _progress_apart(arguments: Namespace) -> AbstractContextManager[object]:
    """With --format json, standard output holds nothing else."""
    return redirect_stdout(sys.stderr) if arguments.format == "json" else nullcontext()


def _report(trial: Trial, chosen: System, arguments: Namespace) -> None:
    text = json.dumps(trial.as_json(), indent=1)
    if arguments.format == "json":
        print(text, flush=True)
    else:
        say_trial(trial, chosen, as_ranking=arguments.layouts is not None)
    if arguments.out:
        atomic.write_bytes(arguments.out, text.encode())


def main(arguments: Namespace) -> int:
    request = TrialRequest(
        arguments.system,
        arguments.steps,
        arguments.layouts,
        arguments.one_rank,
        arguments.input,
        arguments.point,
        arguments.max_epoch_time,
    )
    chosen = running.chosen_system(request)
    systems = running.systems_to_try(chosen, request)
    if arguments.out:
        require_place_for(arguments.out)
    site = running.on_this_machine(systems[0]) if request.one_rank else systems[0]
    if arguments.dry_run:
        job, _ = submission.batch_job(site, request, arguments.out)
        on_system.show_launch(job, is_submitted=on_system.must_submit(site, arguments.relay))
        return 0
    running.require_ready(systems, request.one_rank)
    if on_system.must_submit(site, arguments.relay):
        with _progress_apart(arguments):
            status, saved = submission.submit(site, request, arguments.out, arguments.wait)
        if saved and arguments.format == "json":
            print(saved)
        return status

    with on_system.running_on("trial", site, arguments.system, arguments.relay) as runner:
        try:
            with _progress_apart(arguments):
                tried = running.try_layouts(runner, systems, request)
        except running.StoppedError:
            console.warn("stopped. A trial keeps nothing but the data set, and starts afresh the next time")
            return EXIT_STATUS
        trial = Trial(tried, request.one_rank, request.max_epoch_time_s)
        _report(trial, chosen, arguments)
        # Raised in here, so that the output to which the message points is kept.
        trial.raise_failures()
    return 0 if trial.passed else 1
