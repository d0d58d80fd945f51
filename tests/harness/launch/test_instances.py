"""Jobs side by side under real launchers. Their ranks are a small program, which follows the job protocol."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fractalbench.harness.launch.instances import launch_together
from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.settings import LauncherSettings
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.task import Task
from fractalbench.reference.runtime.stop import StopRequest
from support import workload
from support.product import processes_in

RANK = """
import json, os, pathlib, signal, sys, time

fate, work = sys.argv[1], pathlib.Path(sys.argv[-1]).parent
names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "PMI_RANK", "MASTER_PORT")
os.write(1, json.dumps([os.environ.get(name) for name in names]).encode() + b"\\n")
if os.environ["RANK"] == "1":
    if fate == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fate == "lost":
        os.kill(os.getppid(), signal.SIGKILL)
    sys.exit()
if fate != "healthy":
    time.sleep(600)
while not (work.parent / "others-ended").exists():
    with open(work / "progress.jsonl", "a") as progress:
        print(json.dumps({"stage": "epoch 1", "done": 1, "total": 2}), file=progress)
    time.sleep(0.2)
(work / "draft").write_text(json.dumps({"status": "success", "message": "trained"}))
(work / "draft").rename(work / "outcome.json")
"""
OPEN_MPI = LauncherSettings(
    "mpi", 1, options=("--oversubscribe", "--allow-run-as-root"), env={"PATH": "/usr/bin:/bin"}
)
NEEDS_OPEN_MPI = pytest.mark.skipif(not Path("/usr/bin/mpiexec.openmpi").exists(), reason="needs Open MPI")


def tasks_with(fates, folder, stall_timeout):
    job = replace(workload.make_job(folder, folder, ranks=2), stall_timeout=stall_timeout)
    return [
        Task(
            f"instance {number}",
            "train",
            replace(job, work_dir=folder / str(number)),
            folder / f"{number}.txt",
            program=(sys.executable, "-S", "-c", RANK, fate),
        )
        for number, fate in enumerate(fates)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [LauncherSettings("local", 1), LauncherSettings("mpi", 1), pytest.param(OPEN_MPI, marks=NEEDS_OPEN_MPI)],
    ids=["local", "MPICH", "Open MPI"],
)
def test_an_instance_that_is_killed_or_lost_costs_only_itself(tmp_path, launcher, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    tasks = tasks_with(["killed", "healthy", "lost"], tmp_path, stall_timeout=1.5)
    ended = []

    def observer(instance, event):
        if event.get("ended"):
            ended.append(instance)
        if len(ended) == 2:
            (tmp_path / "others-ended").touch()

    killed, healthy, lost = launch_together(
        tasks, tmp_path, Site(launcher), Shape(1, 6), observer, StopRequest()
    )
    assert f"instance 0: rank 1 on {os.uname().nodename} was killed by SIGKILL" in str(killed)
    assert str(lost).startswith("instance 2: ")
    assert (healthy.status, ended[-1], len(ended)) == ("success", 1, 3)
    assert sorted(map(json.loads, tasks[1].console.read_text().splitlines())) == [
        ["0", "2", "2", "6", None, None],
        ["1", "2", "3", "6", None, None],
    ]
    assert not processes_in(tmp_path)
