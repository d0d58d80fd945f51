"""A long wait says what it waits for, and costs the shared file system little."""

import os
import sys

import pytest

from fractalbench.harness.launch import joined, monitor
from fractalbench.harness.launch.diagnosis import JobError
from fractalbench.harness.launch.settings import LauncherSettings
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import launch
from fractalbench.harness.launch.task import Task
from fractalbench.reference.runtime import waiting
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.stop import StopRequest
from support import workload

LOCAL = Site(LauncherSettings("local", 600))
STEP = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "4"}
# All that release 1.0 asked of an implementation, for an orderly stop.
VENDOR = """
import json, pathlib, sys, time

work = pathlib.Path(sys.argv[-1]).parent
(work / "progress.jsonl").write_text('{"stage": "epoch 1", "done": 0, "total": 9}\\n')
while not (work / "stop").exists():
    time.sleep(0.02)
(work / "outcome.json").write_text(json.dumps({"status": "stopped", "message": "saved"}))
"""


@pytest.mark.parametrize(
    ("more", "size"),
    [({}, 4), ({"SLURM_PTY_PORT": "1"}, 1), ({"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}, 4)],
    ids=["a step", "the shell of srun --pty", "a step from that shell"],
)
def test_inherited_variables_are_no_proof_of_a_launch(monkeypatch, more, size):
    for name, value in (STEP | more).items():
        monkeypatch.setenv(name, value)
    assert joined.own_rank().size == size


def test_a_copy_that_waits_for_others_names_the_variable_that_promised_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(joined, "PATIENCE_S", 0.3)
    monkeypatch.setattr(waiting, "FIRST_REMINDER_S", 0)
    with pytest.raises(RunError, match=r"only 1 of 4 ranks have met\. WORLD_SIZE says that 4 were started"):
        joined.Leader(tmp_path, Rank(0, 4, 0, "torchrun"), LOCAL).__enter__()
    assert "If this is the only one, unset that variable" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_launcher_that_keeps_the_ranks_waiting_is_quoted(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_FIRST_NOTICE_S", 0.2)
    script = f"echo queued and waiting for resources; until [ -e {tmp_path}/heard ]; do sleep 0.02; done"
    site = Site(LauncherSettings("custom", 600, ("sh", "-c", script)))
    task = Task("run 0", "train", workload.make_job(tmp_path, tmp_path), tmp_path / "console.txt")

    def listener(event):
        if "for ranks from the launcher" in event["note"] and "waiting for resources" in event["note"]:
            (tmp_path / "heard").touch()

    with pytest.raises(JobError, match="left no outcome"):
        launch(task, site, listener, StopRequest())
    assert (tmp_path / "heard").exists()


def test_code_that_reports_an_epoch_stops_in_order(tmp_path):
    job = workload.make_job(tmp_path, tmp_path)
    task = Task("run 0", "train", job, tmp_path / "console.txt", (sys.executable, "-c", VENDOR))
    stop = StopRequest()
    assert launch(task, LOCAL, lambda _: setattr(stop, "requested", True), stop).message == "saved"


@pytest.mark.parametrize("ranks", [2, 64, 6144])
def test_idle_followers_read_the_shared_folder_less_the_more_they_are(ranks):
    reads = 0
    idle_s = 0
    while idle_s < 600:
        idle_s += joined.pause_between_reads(ranks, idle_s)
        reads += 1
    assert reads < 100
    assert ranks / joined.pause_between_reads(ranks, 0) < 310
