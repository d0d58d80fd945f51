"""One rank of a real job goes wrong."""

import signal

import pytest

from fractalbench.harness.launch.diagnosis import diagnose
from fractalbench.reference.runtime.failures import Failure
from support import faults, workload
from support.product import HARNESS, harness, processes_in, start, wait_for, write_system

pytestmark = pytest.mark.slow

FAULTS = {
    "killed": (faults.KILL, "was killed by SIGKILL"),
    "stalled": ("time.sleep(1000)", "made no progress"),
    "raising": ("raise MemoryError('out of luck')", "failed: MemoryError: out of luck"),
}


@pytest.mark.mpi
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_generation_ends_the_job_and_names_the_rank(tmp_path, fault):
    write_system(tmp_path, {"ranks_per_node": 2}, launcher={"kind": "mpi", "stall_timeout": 6})
    env = faults.injected(tmp_path, faults.VOLUME, FAULTS[fault][0], rank=1, when="call >= 3")
    error = harness("run", "system.yml", cwd=tmp_path, env=env, status=3).partition("error: ")[2]
    assert error.startswith("data: rank 1 on ")
    assert FAULTS[fault][1] in error
    assert not processes_in(tmp_path)


@pytest.mark.parametrize(
    ("fault", "message", "rank"),
    [(*FAULTS["killed"], 1), (*FAULTS["raising"], 0), (*FAULTS["stalled"], 1),
     ("os.kill(os.getpid(), signal.SIGSTOP)", "stopped answering", 0)],
    ids=["killed", "raising", "stalled", "frozen"],
)  # fmt: skip
def test_a_fault_in_training_ends_the_job_and_names_the_rank(tmp_path, datasets, fault, message, rank):
    run = {"dc_num_shards": [2, 1, 1], "dataset_dir": str(datasets), "warmup_batches": 0}
    write_system(tmp_path, {"ranks_per_node": 2}, run=run, launcher={"stall_timeout": 6})
    env = faults.injected(tmp_path, faults.STEP, fault, rank)
    error = harness("run", "system.yml", cwd=tmp_path, env=env, status=3).partition("error: ")[2]
    assert error.startswith(f"run 0: rank {rank} on ")
    assert message in error
    assert not processes_in(tmp_path)


def test_no_rank_outlives_a_killed_harness(tmp_path, datasets):
    words = ("train", "--ranks", 2, "--run-dir", tmp_path, "--dataset-dir", datasets, "--target-dice", 1)
    with start(HARNESS, *words, cwd=tmp_path) as killed:
        wait_for((tmp_path / "log.txt").exists)
        assert len(processes_in(tmp_path)) == 5
        killed.send_signal(signal.SIGKILL)
    wait_for(lambda: not processes_in(tmp_path), seconds=30)


def test_copies_that_each_believe_they_are_alone_write_nothing(tmp_path):
    launcher = {"kind": "custom", "command": ["sh", "-c", '"$@" & "$@"; wait', "sh", "{command}"]}
    write_system(tmp_path, {"ranks_per_node": 2}, launcher=launcher)
    for command, status in (("run", 3), ("doctor", 1)):
        output = harness(command, "system.yml", cwd=tmp_path, status=status)
        assert "needs 2 ranks, but this process is rank 0 of 1" in output
    assert not [*tmp_path.glob("datasets/scale*"), *tmp_path.rglob("result_0.txt")]


def test_ranks_that_see_different_data_sets_stop(tmp_path, datasets):
    other = workload.with_data(workload.make_job(tmp_path, datasets, dataset_seed=1))
    other.write(tmp_path / "other.json")
    swap = "arguments = (owner.Job.read(__import__('pathlib').Path('other.json')), arguments[1])"
    where = ("train", "reference.training.worker", "_read_manifest")
    env = faults.injected(tmp_path, where, swap, rank=1, when="True")
    output = harness("train", "--ranks", 2, "--dataset-dir", datasets, cwd=tmp_path, env=env, status=3)
    assert "rank 1 on " in output
    assert "sees a data set with digest" in output


def test_among_thousands_of_waiting_ranks_the_one_behind_is_named():
    failures = [
        Failure(rank, "waiting", "made no progress", 9 - (rank == 4711), f"n{rank // 4}")
        for rank in range(6144)
    ]
    assert diagnose(failures, 6144, []).text.startswith("rank 4711 on n1177 fell behind")
