"""Data generation against the usual method, and the dense files against a plain write."""

import itertools
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.timing import medians, peak_of, row
from fractalbench.harness.terminal.text import size
from fractalbench.reference.datagen import dense, fractals, volumes
from fractalbench.reference.layout import Layout
from support import product, workload


@numba.njit
def _point_cloud(maps, probability, count):
    points = np.zeros((count, 3))
    for n in range(1, count):
        m, (x, y, z) = maps[0] if np.random.random() < probability else maps[1], points[n - 1]
        for axis in range(3):
            points[n, axis] = m[3 * axis] * x + m[3 * axis + 1] * y + m[3 * axis + 2] * z + m[9 + axis]
    return points


def _usual_voxel_lists(recipe, number):
    """A numba chaos game that returns a point cloud, voxelised with NumPy."""
    edge = recipe.settings.edge
    for category, instance in recipe.contents[number]:
        chosen = recipe.categories[category]
        for maps in fractals._variants(chosen, instance):
            points = _point_cloud(maps, chosen.threshold / 2**53, recipe.settings.points_per_instance)
            if (np.abs(points) < 1e10).all():
                break
        low, high = points.min(axis=0), points.max(axis=0)
        voxels = ((points - (low + high) / 2) * (edge / (high - low).max()) + edge / 2).astype(np.int64)
        np.unique(np.ravel_multi_index(voxels.clip(0, edge - 1).T, (edge,) * 3))


def _voxel_lists():
    recipe = volumes.Recipe.of(workload.settings("large").data)
    numbers = range(recipe.settings.volumes)
    with ThreadPoolExecutor(2) as pool:
        rivals = {
            "usual": lambda: [_usual_voxel_lists(recipe, number) for number in numbers],
            "one": lambda: [recipe.make(number).edge for number in numbers],
            "two": lambda: list(pool.map(lambda number: recipe.make(number).edge, numbers)),
        }
        usual, one, two = medians(rivals, rounds=5).values()
    row("voxel lists, scale 8, one thread", f"{one:.2f} s: {usual / one:.1f}x the usual method", "8x")
    row("the same, two threads", f"{one / two:.2f}x one", "1.8x")


def _generate(folder, *words, launcher=()):
    shutil.rmtree(folder / "fresh", ignore_errors=True)
    return peak_of(*launcher, product.HARNESS, "generate", "--dataset-dir", "fresh", *words, cwd=folder)


def _full(folder):
    def on_ranks(count):
        launcher = ("taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:count])))
        launcher += (product.MPIEXEC, "-n", count)
        return lambda: peaks.append(
            _generate(folder, "--problem", "full", "--input", "sparse", launcher=launcher)
        )

    peaks = []
    one, two = medians({1: on_ranks(1), 2: on_ranks(2)}, rounds=1, warm_up=0).values()
    row(
        "full's sparse data set, whole command, two ranks",
        f"{two:.0f} s, {size(peaks[1])}",
        "300 s, 2 GiB",
    )
    row("the same, against one rank on one core", f"{one / two:.2f}x", "1.8x")


def _dense(folder):
    job = workload.make_job(folder, folder / "fresh", "medium", n_instances_used_per_fractal=36)
    total, chunk = job.settings.volumes * 13 * 128**3, bytes(1 << 22)

    def plain():
        with open(folder / "plain", "wb") as file:
            for _ in range(total // len(chunk)):
                file.write(chunk)
            os.fsync(file.fileno())

    def clear():
        shutil.rmtree(folder / "fresh", ignore_errors=True)
        (folder / "plain").unlink(missing_ok=True)
        os.sync()

    ours, written = medians(
        {"ours": lambda: workload.make_data(job), "plain": plain}, 3, before=clear
    ).values()
    row(
        "dense files, 60 volumes of medium",
        f"{size(total / ours)}/s: {written / ours:.0%} of a plain write",
        "70%",
    )
    few = ("--n-instances-used-per-fractal", "3", "--problem")
    peaks = [size(_generate(folder, *few, problem)) for problem in ("medium", "large", "xlarge")]
    row("memory for dense files of 128³, 256³ and 512³", ", ".join(peaks), "no growth")

    (path, *_), worst = sorted((folder / "fresh").glob("*/dense/*.npy")), 0
    for shards in ((2, 1, 1), (2, 2, 2), (4, 4, 4), (3, 3, 3), (1, 1, 3)):
        layout = Layout(1, shards)
        for rank in itertools.islice(range(layout.ranks), 0, None, 5):
            shape = tuple(map(len, box := layout.box(rank, 512, 16)))
            read = dense.read_box(
                path, 512, box, np.empty((*shape, 3), np.float32), np.empty(shape, np.uint8)
            )
            worst = max(worst, read / (13 * math.prod(shape)))
    row("bytes read by a rank, blocks of 128³ and more", f"{worst:.2f}x its block", "1.1x")
    clear()


def main(folder):
    _voxel_lists()
    _full(folder)
    _dense(folder)
