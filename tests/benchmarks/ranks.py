"""Two ranks against one, the wait for input, and the memory estimate against measured peaks."""

import os
import statistics
import tempfile

from benchmarks.timing import row
from fractalbench.harness import estimates
from fractalbench.harness.text import size
from fractalbench.reference.parallel.layout import Layout
from support import product, workload


def _train(folder, problem, ranks=1, cores=None, **changes):
    """The values in the log of one epoch."""
    place = tempfile.mkdtemp(dir=folder)
    chosen = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    words = product.flags({"problem": problem, "ranks": ranks, "epochs": 1, "run_dir": place} | changes)
    product.run("taskset", "-c", chosen, product.HARNESS, "train", *words, cwd=folder, status=None)
    return {record["key"]: record["value"] for record in product.records(folder / place / "log.txt")}


def _two_ranks(folder):
    few = {"n_instances_used_per_fractal": 30}
    layouts = {"one": {}, "shards": {"ranks": 2, "dc_num_shards": [2, 1, 1]}, "replicas": {"ranks": 2}}
    steps = {name: [] for name in layouts}
    for _ in range(3):
        for name, layout in layouts.items():
            values = _train(folder, "small", cores=layout.get("ranks", 1), **few, **layout)
            steps[name].append(values["step_time_s"])
    one, shards, replicas = map(statistics.median, steps.values())
    measured = f"{one / shards:.2f}x as shards, {one / replicas:.2f}x as replicas"
    row("small on two ranks of one thread, against one", measured, "1.6x")


def _input(folder):
    for problem in ("tiny", "small"):
        (times,) = _train(folder, problem)["rank_times"]["slowest"]
        share = times["input_s"] / (times["input_s"] + times["compute_s"])
        row(f"waiting for input, {problem}, cold cache", f"{share:.1%} of the steps' time", "under 2%")


def _memory(folder):
    for scale, width in ((5, 16), (6, 32), (7, 16)):
        changes = {"problem_scale": scale, "unet_base_width": width, "n_instances_used_per_fractal": 3}
        peak = _train(folder, "small", warmup_batches=0, **changes)["peak_memory"]["host_bytes"]
        estimate = estimates.memory(workload.settings("small", **changes), Layout(1, (1, 1, 1)), False).host
        measured = f"{size(estimate)} for a peak of {size(peak)}: {estimate / peak - 1:+.0%}"
        row(f"memory estimate, {2**scale}³, width {width}, batch 2", measured, "within 25%")


def main(folder):
    _two_ranks(folder)
    _input(folder)
    _memory(folder)
