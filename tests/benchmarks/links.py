"""A sharded step on two hosts with a delayed link between them, against release 1.0."""

import io
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.timing import row
from support import hosts, product, workload

# The shards, and the link's delay each way in milliseconds.
CASES = (([2, 2, 1], None), ([2, 2, 1], 5), ([2, 1, 1], 5))
SHORT = {"n_instances_used_per_fractal": 6, "epochs": 1, "local_batch_size": 1, "warmup_batches": 0}


def _unpack_release(folder):
    """Returns the folder from which Python imports that release, or None in a clone without it."""
    words = ["git", "archive", "--prefix=fractalbench/", product.RELEASE_1_0, "reference", "rules"]
    archive = subprocess.run(words, cwd=product.ROOT, capture_output=True)
    if archive.returncode:
        return None
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def _run(place, datasets, machines, shards, source):
    """Ranks lie on the hosts like a chessboard's squares, so that every face of a block crosses the link."""
    ranks = shards[0] * shards[1]
    job = workload.make_job(
        place, datasets, ranks=ranks, dc_num_shards=shards, checkpoint_interval=-1, **SHORT
    )
    job = replace(workload.with_data(job), nodes=2, ranks_per_node=ranks // 2)
    job.write(place / "job.json")
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            host = machines.on(sum(divmod(rank, shards[1])) % 2)
            words = (*host, sys.executable, "-m", "fractalbench.reference", "train", place / "job.json")
            env = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1", "PYTHONPATH": source}
            processes.append(stack.enter_context(product.start(*words, cwd=place, env=env)))
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    logged = {record["key"]: record["value"] for record in product.records(job.log)}
    assert "step_time_s" in logged, "\n".join(outputs)
    return logged


def main(folder):
    release = _unpack_release(folder / "release")
    if not hosts.AVAILABLE or not release:
        row("a delayed link", f"not run: it {hosts.NEEDS}, and a clone with release 1.0 in its history")
        return
    for number, (shards, delay_ms) in enumerate(CASES):
        with hosts.Hosts(2, links={1: hosts.Link(delay_ms)}) as machines:
            now = _run(folder / f"now{number}", folder, machines, shards, "")
            before = _run(folder / f"before{number}", folder, machines, shards, str(release))
        assert now["reference_digest"] != before["reference_digest"], "both ran the same code"
        ours = now["step_time_s"]
        theirs = before["step_time_s"]
        measured = f"{1000 * ours:,.0f} ms, and {1000 * theirs:,.0f} ms in 1.0: {theirs / ours:.2f}x"
        row(f"tiny on {shards}, two hosts, {delay_ms or 0} ms of delay each way", measured)
