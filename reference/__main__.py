"""The job protocol: `python -m fractalbench.reference generate|train JOB.json`, once for each rank."""

import argparse
import os
import sys
import traceback
from pathlib import Path

from fractalbench.reference.errors import BenchmarkError, describe
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.parallel.ranks import Rank, identify
from fractalbench.reference.parallel.watchdog import Watchdog
from fractalbench.reference.progress import Progress


def perform(action: str, job: Job, rank: Rank, watchdog: Watchdog) -> None:
    """Each action imports its own half, so that neither pays for both numba and torch."""
    job.work.failures.mkdir(parents=True, exist_ok=True)
    if rank.index == 0:
        job.work.outcome.unlink(missing_ok=True)
    progress = Progress(job.work.progress if rank.index == 0 else None)
    progress.advance("starting")
    outcome: Outcome | None
    if action == "generate":
        from fractalbench.reference.datagen.generate import generate

        outcome = generate(job, rank, watchdog, progress)
    else:
        from fractalbench.reference.training.run import train

        outcome = train(job, rank, watchdog, progress)
    if outcome and rank.index == 0:
        outcome.write(job.work.outcome)
        print(outcome.message, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fractalbench.reference", description=__doc__)
    parser.add_argument("action", choices=["generate", "train"])
    parser.add_argument("job", type=Path)
    arguments = parser.parse_args()
    try:
        job = Job.read(arguments.job)
        rank = identify(os.environ, job.ranks, job.ranks_per_node)
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return error.status

    with Watchdog(job.work, rank.index, job.stall_timeout) as watchdog:
        try:
            perform(arguments.action, job, rank, watchdog)
        except Exception as error:
            watchdog.report_error(error)
            if not isinstance(error, BenchmarkError | OSError):
                traceback.print_exc()
            print(f"rank {rank.index}: {describe(error)}", file=sys.stderr, flush=True)
            # An orderly exit would wait for ranks that are gone, in MPI_Finalize or in NCCL.
            os._exit(error.status if isinstance(error, BenchmarkError) else BenchmarkError.status)
    # A missed target is an answer, given in the outcome. Any other status would make launchers kill rank 0.
    return 0


if __name__ == "__main__":
    sys.exit(main())
