import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.product import HARNESS, harness, logged, result_in, run, summary_of, wait_for, write_system

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(1500)]

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1
PropagateResourceLimits=NONE
SlurmdParameters=config_overrides
MailProg=/bin/true
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))
    folder.chmod(0o755)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    text = CONFIGURATION.format(
        host=socket.gethostname().partition(".")[0], folder=folder, ports=free_ports()
    )
    (folder / "slurm.conf").write_text(text)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    daemons = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            daemons.append(
                subprocess.Popen(["munged", "-F", "-f", f"--socket={folder}/munge.socket", *files])
            )
            wait_for((folder / "munge.socket").exists)
            daemons += [
                subprocess.Popen([name, "-D"], stderr=subprocess.DEVNULL) for name in ("slurmctld", "slurmd")
            ]
            wait_for(lambda: "idle\n" in run("sinfo", "-h", "-o", "%T", cwd=folder, status=None))
            yield
        finally:
            run("scancel", "--partition=debug", cwd=folder, status=None)
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()
            shutil.rmtree(folder, ignore_errors=True)


def job_field(job, name):
    return re.search(rf"\b{name}=(.*?)(?: \w+=|\s*$)", run("scontrol", "show", "job", job, cwd="/"), re.M)[1]


def wait_until_ended(job):
    wait_for(lambda: job_field(job, "JobState") in ("COMPLETED", "FAILED", "TIMEOUT"), seconds=900)
    return job_field(job, "JobState")


def test_the_script_from_the_image_requeues_before_its_limit_and_completes(sif, tmp_path):
    folder, comment = tmp_path / "it's a $(touch injected) folder", "a \"b\" 'c' $(touch injected) \\ # d"
    launcher = {
        "kind": "slurm",
        "partition": "debug",
        "time_limit": "3",
        # The warning then comes within the first half minute.
        "sbatch_options": ["--signal=B:USR1@135", "--comment", comment],
        "env": {"ODD": "a b\n$(touch injected)"},
    }
    write_system(folder, {"ranks_per_node": 2}, run={"dc_num_shards": [2, 1, 1]}, launcher=launcher)
    line = run("apptainer", "run", sif, "harness", "run", "system.yml", cwd=folder).splitlines()[-1]
    # Nothing of the host's Python is left on the PATH.
    bare = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
    job = run(*shlex.split(line), cwd=folder, env=bare).split()[-1]
    assert job_field(job, "Comment") == comment

    wait_for(lambda: job_field(job, "Restarts") != "0" or job_field(job, "JobState") == "FAILED")
    run("scontrol", "update", f"JobId={job}", "TimeLimit=30", cwd=folder, status=None)
    state = wait_until_ended(job)
    output = (folder / f"slurm-{job}.out").read_text()
    assert state == "COMPLETED", output
    assert "Stopped." in output
    summary = summary_of(result_in(folder))
    assert f"{summary['fom']:.0f} 1/Ms" in output
    assert summary["layout"]["shards"] == [2, 1, 1]
    assert "alone" not in output, "MPI did not connect the ranks"
    assert logged(result_in(folder) / "result_0.txt", "container")[0]["image"] == sif.name
    assert not list(tmp_path.rglob("injected"))
    harness("check", "results", cwd=folder)


def test_a_failing_rank_fails_the_batch_job_and_is_named(tmp_path):
    write_system(tmp_path, {"ranks_per_node": 2, "device": "xpu"}, launcher={"kind": "slurm"})
    job = re.search(r"Submitted batch job (\d+)", harness("run", "system.yml", cwd=tmp_path))[1]
    assert wait_until_ended(job) == "FAILED"
    assert job_field(job, "ExitCode") == "3:0"
    assert re.search(
        r"error: run 0: rank \d .* device xpu was asked for", (tmp_path / f"slurm-{job}.out").read_text()
    )


def test_inside_an_allocation_srun_starts_the_ranks(tmp_path):
    write_system(tmp_path, {"ranks_per_node": 2}, launcher={"kind": "slurm"})
    output = run("salloc", "--ntasks=2", HARNESS, "doctor", "system.yml", cwd=tmp_path, status=None)
    assert "found 2 ranks on 1 node, as asked" in output
