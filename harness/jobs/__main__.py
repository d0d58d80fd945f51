"""The harness's own jobs, `stage`, `predict` and `probe`, which follow the reference's protocol."""

import sys

from fractalbench.reference.__main__ import main
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog


def perform(action: str, job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome | None:
    if action == "stage":
        from fractalbench.harness.jobs.stage import stage

        return stage(job, rank, watchdog, progress)
    if action == "predict":
        from fractalbench.harness.jobs.predict import predict

        return predict(job, rank, watchdog)
    from fractalbench.harness.jobs.probe import probe

    return probe(job, rank, watchdog, progress)


if __name__ == "__main__":
    sys.exit(main(["stage", "predict", "probe"], perform))
