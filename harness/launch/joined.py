"""The harness as one of many copies that mpiexec, srun or torchrun started.

Copy 0 leads: it alone makes folders and decisions, and posts each job on a notice in a shared folder. Every
copy runs its own rank of that job as a child.
"""

import hashlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from fractalbench.harness.launch.commands import Command
from fractalbench.harness.launch.shim import follow_parent
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import Task, launch, supervise
from fractalbench.harness.terminal.console import Listener
from fractalbench.reference.job import Outcome
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError, RunError
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.stop import StopRequest

PATIENCE_S = 300
_RENEW_S = 0.5
_LAUNCH_IDENTIFIERS = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "FLUX_JOB_ID", "PALS_APID", "PMIX_NAMESPACE", "LSB_JOBID"),
    *("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
)


def _meeting_place(folder: Path) -> Path:
    """The same for the copies of one launch, and different for launches that run side by side."""
    identity = [os.environ.get(name) for name in _LAUNCH_IDENTIFIERS]
    # Hydra exports nothing of the kind, but tells its proxy on each node where mpiexec listens.
    with suppress(psutil.Error):
        for words in (parent.cmdline() for parent in psutil.Process().parents()):
            if "--control-port" in words[:-1]:
                identity.append(words[words.index("--control-port") + 1])
                break
    return (
        folder.absolute()
        / f".launch-{hashlib.sha256(repr([identity, sys.argv[1:]]).encode()).hexdigest()[:16]}"
    )


class Leader:
    def __init__(self, folder: Path, rank: Rank, site: Site) -> None:
        self._place, self._rank, self._site = _meeting_place(folder), rank, site
        self._notice: dict[str, Any] = {"launch": secrets.token_hex(8), "job": None}
        self._over = threading.Event()
        self._poster = threading.Thread(target=self._post, daemon=True)
        self._mpi_is_spent = False
        self.nodes = 0

    def _post(self) -> None:
        while True:
            with suppress(OSError):
                atomic.write_json(self._place / "notice.json", self._notice | {"renewed": time.time_ns()})
            if self._over.wait(_RENEW_S):
                return

    def __enter__(self) -> Self:
        answers = self._place / self._notice["launch"]
        answers.mkdir(parents=True)
        self._poster.start()
        try:
            deadline = time.monotonic() + PATIENCE_S
            while len(found := list(answers.glob("[0-9]*"))) < self._rank.size - 1:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"only {len(found) + 1} of {self._rank.size} ranks met in {self._place.parent}. "
                        "Use a folder that every node sees."
                    )
                time.sleep(0.1)
            hosts = Counter([socket.gethostname(), *(path.read_text() for path in found)])
            if len(set(hosts.values())) > 1:
                raise InputError("the nodes have different numbers of ranks. Launch equally many on each.")
        except BaseException:
            self.__exit__()
            raise
        self.nodes = len(hosts)
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._poster.join()
        shutil.rmtree(self._place, ignore_errors=True)

    def run(self, task: Task, listener: Listener, stop: StopRequest) -> Outcome:
        # A launcher lets each rank initialise MPI only once.
        if task.action == "generate" and self._mpi_is_spent:
            return launch(task.alone(), self._site, listener, stop)
        self._mpi_is_spent |= task.action == "generate"
        words = task.prepare(self._site)
        self._notice = self._notice | {"job": {"words": words, "stop": str(task.job.work.stop)}}
        return supervise(task, [Command(tuple(words), rank=0, inherits=True)], listener, stop)


def follow(folder: Path, rank: Rank) -> None:
    """Runs this copy's rank of each job, until the leader takes the notice down."""
    place, last, job = _meeting_place(folder), None, None
    child: subprocess.Popen[bytes] | None = None
    heard, joined = time.monotonic(), False
    with StopRequest() as stop:
        while time.monotonic() - heard < PATIENCE_S:
            try:
                os.listdir(place.parent)  # Makes NFS forget that the folder was missing.
                notice = json.loads((place / "notice.json").read_bytes())
            except OSError:
                if joined and not place.exists():
                    return
                notice = last
            # Only a notice that changes has a living leader; a killed one may have left its own.
            if last is not None and notice != last:
                heard = time.monotonic()
                if not joined:
                    atomic.write_bytes(
                        place / notice["launch"] / str(rank.index), socket.gethostname().encode()
                    )
                    joined = True
                if notice["job"] != job and (child is None or child.poll() is not None):
                    job = notice["job"]
                    child = subprocess.Popen(
                        job["words"], close_fds=False, preexec_fn=follow_parent(signal.SIGKILL)
                    )
            last = notice
            if stop.requested and job:
                Path(job["stop"]).touch()
            if child and child.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(min(30, max(1, rank.size / 50)))
            else:
                time.sleep(_RENEW_S / 2)
    raise RunError(f"rank {rank.index} heard nothing from rank 0 in {place.parent} for {PATIENCE_S} s.")
