"""Two ranks against one, the wait for input, and the memory estimate against measured peaks."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.timing import medians, row
from fractalbench.harness.planning import estimates
from fractalbench.harness.terminal.text import size
from fractalbench.reference.layout import Layout
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import identify
from fractalbench.reference.training.worker import open_mesh
from support import product, workload

FEW = {"n_instances_used_per_fractal": 6}
STEPS = 3


def _train(folder, problem, **changes):
    """The values in the log of a run."""
    place = tempfile.mkdtemp(dir=folder)
    words = product.flags({"problem": problem, "run_dir": place} | changes)
    product.harness("train", *words, cwd=folder, status=None)
    return {record["key"]: record["value"] for record in product.records(folder / place / "log.txt")}


def _take_turns(folder):
    """As one of two ranks. While rank 0 steps alone, the other sleeps."""
    rank = identify(os.environ, 2, 2)
    torch.set_num_threads(1)
    sharded = workload.make_job(folder, folder, "small", 2, dc_num_shards=[2, 1, 1], **FEW)
    replicated = workload.make_job(folder, folder, "small", 2, **FEW)
    with open_mesh(sharded, rank, workload.idle_watchdog(), Progress(None)) as whole, ExitStack() as stack:

        def stepper(job, mesh):
            trainer, loader = stack.enter_context(workload.trainer_for(job, mesh))
            (batch,) = loader.batches([[0, 1]])

            def take_steps():
                for _ in range(STEPS if mesh.layout.ranks > 1 or rank.index == 0 else 0):
                    trainer.step(batch, 1e-3)
                whole.barrier()

            return take_steps

        replicas = Mesh(replicated.layout, rank.index, whole.device, whole.watchdog)
        rivals = {
            "one": stepper(sharded.alone(), workload.lone_mesh()),
            "shards": stepper(sharded, whole),
            "replicas": stepper(replicated, replicas),
        }
        one, as_shards, as_replicas = medians(rivals, rounds=11).values()
    measured = f"{one / as_shards:.2f}x as shards, {one / as_replicas:.2f}x as replicas"
    row("small on two ranks of one thread, against one", measured, "1.65x")


def _two_ranks(folder):
    workload.with_data(workload.make_job(folder, folder, "small", **FEW))
    words = (sys.executable, "-m", "benchmarks.ranks", folder)
    print(product.run_ranks(*words, ranks=2, cwd=product.ROOT / "tests"), end="")


def _input(folder):
    for problem in ("tiny", "small"):
        (times,) = _train(folder, problem, epochs=1)["rank_times"]["slowest"]
        share = times["input_s"] / (times["input_s"] + times["compute_s"])
        row(f"waiting for input, {problem}, a cold epoch", f"{share:.1%} of the steps", "under 2%")


def _memory(folder):
    for scale, width in ((5, 16), (6, 16), (7, 8)):
        changes = {"problem_scale": scale, "unet_base_width": width, "n_instances_used_per_fractal": 3}
        peak = _train(folder, "small", warmup_batches=0, epochs=1, **changes)["peak_memory"]["host_bytes"]
        estimate = estimates.memory(workload.settings("small", **changes), Layout(1, (1, 1, 1)), False).host
        measured = f"{size(estimate)} for a peak of {size(peak)}: {estimate / peak - 1:+.0%}"
        row(f"memory estimate, {2**scale}³, width {width}, batch 2", measured, "within 25%")


def main(folder):
    _two_ranks(folder)
    _input(folder)
    _memory(folder)


if __name__ == "__main__":
    _take_turns(Path(sys.argv[1]))
