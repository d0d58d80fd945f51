"""The batch script under bash, with stand-ins for srun and the harness. tests/system has the real Slurm."""

import json
import os
import sys
from pathlib import Path

import pytest

from fractalbench.harness.launch import batch_script, slurm
from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.settings import BatchSettings
from support.odd import ODD
from support.product import run

HARNESS = """
import pathlib, sys, time
from fractalbench.harness.launch.relay import Relay

job = pathlib.Path(sys.argv[1])
with Relay(sys.argv[-1], ["--ntasks=8"], job, job / "output") as relay:
    while None in relay.statuses():
        time.sleep(0.02)
sys.exit(7)
"""
SRUN = "import json, os, sys; print(json.dumps([os.environ['ODD'], *sys.argv[1:]]))"


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("90", 5400), ("2:30", 150), ("1:02:03", 3723), ("1-2", 93_600), ("1-0:30", 88_200)],
)
def test_time_limits_mean_what_they_do_to_sbatch(limit, seconds):
    assert slurm.seconds(limit) == seconds


def test_the_batch_script_passes_every_word_on_as_text(tmp_path, monkeypatch):
    folder = tmp_path / '-it\'s $(touch injected)\n"x" é\\n%41'
    job = folder / "elsewhere/job"
    job.mkdir(parents=True)
    Path(tmp_path, "srun").write_text(f"#!{sys.executable}\n{SRUN}")
    Path(tmp_path, "srun").chmod(0o755)
    monkeypatch.chdir(folder)
    settings = BatchSettings("-p $(x)", "a b", "8")
    script = batch_script.header("name", settings, Shape(2, 4), requeues=True, independent=False)
    harness = [sys.executable, "-c", HARNESS, str(job)]
    script += batch_script.body(folder, harness, [], ODD, {"ODD": "".join(ODD)}, requeues=True)
    (tmp_path / "script").write_text(script)

    env = {"SLURM_JOB_ID": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    run("bash", "script", cwd=tmp_path, env=env, status=7)
    given = json.loads((job / "output").read_text())
    assert given == ["".join(ODD), "--ntasks=8", *ODD, str(job / "launch.json")]
    assert not list(tmp_path.rglob("injected"))
    assert {'#SBATCH "--partition=-p $(x)"', "#SBATCH --signal=B:USR1@120"} <= set(script.splitlines())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), "--mem=0 --gres=gpu:4"),
        (("--gpus-per-node=2",), "--mem=0"),
        (("-G8", "--mem-per-cpu", "2G"), ""),
        (("--mem-bind=local", "--gres-flags=enforce-binding"), "--mem=0 --gres=gpu:4"),
    ],
)
def test_a_job_asks_for_the_memory_and_the_gpus_unless_the_site_does(options, expected, monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = slurm.job_resources(BatchSettings(options=options, gpus_per_node=4))
    assert found == ["--exclusive", *expected.split()]
