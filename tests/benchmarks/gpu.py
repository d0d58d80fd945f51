"""A medium step on a GPU against plain PyTorch, then MINUTES of training toward the target."""

import os

import torch

from benchmarks.steps import step_times
from benchmarks.timing import row
from support import product, workload

RIVALS = ("reference", "reference, compiled", "plain", "plain, compiled")


def steps(folder, rivals=RIVALS):
    few = {"n_instances_used_per_fractal": 3, "input": "sparse", "device": "cuda"}
    job = workload.with_data(workload.make_job(folder, folder, "medium", **few))
    for name, seconds in step_times(job, "cuda:0", rivals, steps=10, rounds=5).items():
        row(f"medium step, bf16, {torch.cuda.get_device_name()}: {name}", f"{1000 * seconds:.1f} ms")


def main(folder):
    steps(folder)
    torch.cuda.empty_cache()
    limit = ("timeout", "--foreground", f"{os.environ.get('MINUTES', '10')}m")
    print(product.run(*limit, product.HARNESS, "train", "--problem", "medium", cwd=folder, status=None))
