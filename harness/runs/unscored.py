"""Running jobs outside a campaign, on local ranks or on those of a launch that is already there."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fractalbench import rules
from fractalbench.harness.config import layers
from fractalbench.harness.config.settings import Places, defaults, resolve
from fractalbench.harness.launch.commands import Launcher
from fractalbench.harness.launch.joined import Leader
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import Task, launch
from fractalbench.harness.planning import plan
from fractalbench.harness.terminal import console
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.ranks import Rank, detect
from fractalbench.reference.runtime.stop import StopRequest
from fractalbench.reference.settings import Settings


def own_rank() -> Rank:
    """Rank 0 of 1, unless a launcher started several copies of the harness."""
    rank = detect(os.environ, ranks=1, ranks_per_node=1 << 30)
    if rank.launcher == "PALS":
        raise InputError("PALS does not say how many ranks there are. Export PMI_SIZE and PMI_RANK.")
    return rank


def local_site() -> Site:
    timeout = defaults(rules.schema("system")["properties"]["launcher"])["stall_timeout"]
    return Site(Launcher("local", timeout))


def first_places(request: layers.Request) -> Places:
    return Places.of(layers.values(request.choices[0]))


def pinned_digest(settings: Settings) -> str | None:
    """If the data set is one of the problems'."""
    problems = rules.problems().values()
    return next((one.dataset_digest for one in problems if resolve(one, {}, 1).data == settings.data), None)


@dataclass
class Runner:
    site: Site
    stop: StopRequest
    leader: Leader | None = None

    def job(
        self,
        settings: Settings,
        places: Places,
        folder: Path,
        ranks: int,
        nodes: int | None = None,
        **changes: Any,
    ) -> Job:
        """With its files in `folder`."""
        nodes, folder = nodes or (self.leader.nodes if self.leader else 1), folder.absolute()
        (folder / ".work").mkdir(parents=True, exist_ok=True)
        fields: Mapping[str, Any] = {
            "global_batch_size": settings.local_batch_size * ranks // math.prod(settings.dc_num_shards),
            "dataset": places.data(settings).path,
            "dataset_digest": pinned_digest(settings),
            "work_dir": Path(tempfile.mkdtemp(prefix="job-", dir=folder / ".work")),
            "log": folder / "log.txt",
            "stats": folder / "train_stats.csv",
            "weights": folder / "weights.safetensors",
            "checkpoints": folder / "checkpoints",
            "log_header": {"submission_benchmark": rules.BENCHMARK},
        } | changes
        return Job(settings, nodes, ranks // nodes, stall_timeout=self.site.launcher.stall_timeout, **fields)

    def run(self, task: Task) -> Outcome:
        with console.following(task.title) as listener:
            if self.leader:
                return self.leader.run(task, listener, self.stop)
            return launch(task, self.site, listener, self.stop)

    def generate(
        self, settings: Settings, places: Places, ranks: int = 1, nodes: int | None = None
    ) -> Outcome:
        if lack := plan.lack_of_disk([plan.dataset_need(settings, places)]):
            raise InputError(lack)
        places.dataset_dir.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".generate-", dir=places.dataset_dir))
        whole = replace(settings, dc_num_shards=(1, 1, 1))
        job = self.job(whole, places, scratch, ranks, nodes)
        outcome = self.run(Task("data", "generate", job, job.work_dir / "console.txt"))
        # After a failure the folder stays, as the message points to the output in it.
        shutil.rmtree(scratch, ignore_errors=True)
        return outcome


@contextmanager
def leading(meeting_folder: Path, rank: Rank) -> Iterator[Runner]:
    with ExitStack() as stack:
        site = local_site()
        leader = stack.enter_context(Leader(meeting_folder, rank, site)) if rank.size > 1 else None
        yield Runner(site, stack.enter_context(StopRequest()), leader)
