import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fractalbench.reference.layout import Layout
from fractalbench.reference.runtime import cores
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.ranks import Rank, detect, identify
from fractalbench.reference.training.schedule import global_batches


@pytest.mark.parametrize(
    ("replicas", "shards"), [(2, (1, 1, 1)), (50, (1, 2, 1)), (72, (1, 1, 3)), (24, (4, 8, 8))]
)
@pytest.mark.parametrize("samples", [168, 72])
def test_each_block_of_each_sample_goes_to_exactly_one_rank(replicas, shards, samples):
    layout = Layout(replicas, shards)
    taken = [
        (sample, rank % layout.shards_per_sample)
        for batch in global_batches(range(samples), replicas)
        for rank in range(layout.ranks)
        for sample in layout.samples(rank, batch)
    ]
    assert sorted(taken) == [
        (sample, shard) for sample in range(samples) for shard in range(math.prod(shards))
    ]


@pytest.mark.parametrize("layout", [Layout(24, (4, 8, 8)), Layout(2, (3, 5, 32))])
def test_blocks_tile_the_volume_and_neighbours_touch(layout):
    boxes = [layout.box(rank, 1024, 32) for rank in range(layout.ranks)]
    assert sum(math.prod(map(len, box)) for box in set(boxes)) == 1024**3
    for rank, box in enumerate(boxes):
        for axis in range(3):
            assert box[axis].start % 32 == 0 < len(box[axis])
            assert (layout.neighbour(rank, axis, -1) is None) == (box[axis].start == 0)
            if (after := layout.neighbour(rank, axis, 1)) is None:
                assert box[axis].stop == 1024
            else:
                assert boxes[after][axis].start == box[axis].stop
                assert all(boxes[after][other] == box[other] for other in range(3) if other != axis)
                assert (layout.replica(after), layout.neighbour(after, axis, -1)) == (
                    layout.replica(rank),
                    rank,
                )


BATCH_SHELL = {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
DAEMON_STEP = BATCH_SHELL | {"SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("launcher", "rank", "size", "local"),
    [
        ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
        ("PALS", "PALS_RANKID", "UNUSED", "PALS_LOCAL_RANKID"),
        ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
        ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ],
)
@pytest.mark.parametrize("around", [{}, DAEMON_STEP])
def test_each_launcher_is_recognised_also_inside_slurm(launcher, rank, size, local, around):
    assert identify(around | {rank: "5", size: "8", local: "3"}, 8, 4) == Rank(5, 8, 3, launcher)


def test_a_shell_in_an_allocation_is_not_a_rank():
    assert detect(BATCH_SHELL, 1, 1) == Rank(0, 1, 0, None)


@pytest.mark.parametrize("environment", [{}, BATCH_SHELL, {"PMI_RANK": "0", "PMI_SIZE": "1"}])
def test_a_copy_that_believes_it_is_alone_is_refused(environment):
    with pytest.raises(InputError, match="needs 8 ranks, but this process is rank 0 of 1"):
        identify(environment, 8, 4)


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("cpus", [2, 3, 16, 96])
def test_automatic_threads_together_fit_the_cpus(cpus, accelerated):
    workers = cores.loader_workers("auto", cpus, accelerated)
    assert workers + cores.compute_threads(cpus, accelerated) == cpus
    assert workers > 0 or not accelerated
    assert [cores.loader_workers(count, cpus, accelerated) for count in (0, 7)] == [0, 7]


def test_only_the_threads_that_start_with_the_process_group_get_the_batch_policy():
    with ThreadPoolExecutor(1) as pool:
        with cores.threads_that_do_not_preempt(True):
            pool.submit(int).result()
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_ranks_divide_the_cpus_that_they_share(monkeypatch):
    monkeypatch.setattr(cores, "_quota", lambda: None)
    placements = [
        cores.Placement("a", 0xFF),
        cores.Placement("a", 0xFF),
        cores.Placement("a", 0x700),
        cores.Placement("b", 0xFF),
    ]
    assert [cores.share(placements, rank) for rank in range(4)] == [4, 4, 3, 8]
    monkeypatch.setattr(cores, "_quota", lambda: 2)
    assert cores.share(placements, 3) == 2
