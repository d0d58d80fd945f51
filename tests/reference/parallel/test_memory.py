import sys

import pytest

from support import product, workload

# A step on random data, with every freed block returned to the system, so that the peak is of live tensors.
RANK = """
import os, resource, sys
from pathlib import Path
import psutil, torch
from fractalbench.reference.job import Job
from fractalbench.reference.runtime.ranks import identify
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.training.worker import open_mesh, start_worker
from support import workload

job = Job.read(Path(sys.argv[1]))
rank = identify(os.environ, job.ranks, job.ranks)
with open_mesh(job, rank, workload.idle_watchdog(), Progress(None)) as mesh:
    with start_worker(job, mesh) as worker:
        before = psutil.Process().memory_info().rss
        worker.trainer.step(next(worker.loader.batches([[0]])), 1e-3)
        grown = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        Path(sys.argv[1]).with_name(f"growth_{mesh.rank}").write_text(str(grown))
"""


def growth(folder, datasets, shards):
    ranks = shards[0] * shards[1]
    changes = {"problem_scale": 7, "unet_bottleneck_dim": 5, "local_batch_size": 1, "input": "sparse"}
    job = workload.make_job(folder, datasets, ranks=ranks, dc_num_shards=shards, **workload.FEW, **changes)
    workload.with_data(job).write(folder / "job.json")
    words = (sys.executable, "-c", RANK, folder / "job.json")
    env = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    product.run_ranks(*words, ranks=ranks, cwd=product.ROOT / "tests", env=lambda _: env)
    return [int((folder / f"growth_{rank}").read_text()) for rank in range(ranks)]


@pytest.mark.slow
def test_four_shards_each_need_under_30_per_cent_of_one_ranks_activations(tmp_path, datasets):
    (whole,), shards = growth(tmp_path, datasets, [1, 1, 1]), growth(tmp_path, datasets, [2, 2, 1])
    print(f"{whole >> 20} MiB on one rank, {max(shards) >> 20} MiB on each of four shards")
    assert whole > 800 << 20, "activations do not dominate"
    assert max(shards) < 0.3 * whole
