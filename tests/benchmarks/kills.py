"""Campaigns that are killed at 50 random moments must end as uninterrupted ones do, and pass the check."""

import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.timing import row
from support import product


def _holds(pattern):
    """A file that is being written, and not one that an earlier kill left."""

    def holds(folder):
        with suppress(FileNotFoundError):
            return any(path.stat().st_mtime > time.time() - 0.5 for path in folder.glob(pattern))

    return holds


def _trains(folder):
    logs = sorted(product.result_in(folder).glob("result_?.txt"))
    recent = [
        one["key"]
        for log in logs[-1:]
        for one in product.records(log)
        if one["time_ms"] > 1000 * time.time() - 200
    ]
    return "epoch_start" in recent


RESULT = "results/local/results/box/tiny"
# When each kind of moment has come, and the longest wait after that.
MOMENTS = {
    "generation": (_holds("datasets/*/dense/.*.tmp"), 0.05),
    "start-up": (lambda _: True, 4),
    "training": (_trains, 2),
    "a checkpoint's write": (_holds(f"{RESULT}/.work/checkpoints/*/.*.tmp"), 0),
    "the weights' write": (_holds(f"{RESULT}/weights/.*.tmp"), 0),
    "scoring": (lambda folder: product.logged(folder / RESULT / "result_4.txt", "run_stop"), 8),
}


def _kill_at(folder, moment, chance):
    """Returns whether the campaign was still running."""
    (has_come, longest), child = (
        MOMENTS[moment],
        product.start(product.HARNESS, "run", "system.yml", cwd=folder),
    )
    with child:
        while child.poll() is None and not has_come(folder):
            time.sleep(0.001)
        time.sleep(chance.uniform(0, longest))
        if child.poll() is not None:
            assert child.returncode == 0, child.stdout.read()
            return False
        top = psutil.Process(child.pid)
        for process in (*reversed(top.children(recursive=True)), top):
            with suppress(psutil.Error):
                process.kill()
    product.wait_for(lambda: not product.processes_in(folder))
    time.sleep(0.5)
    return True


def _trace(folder):
    result = product.result_in(folder)
    return product.contents(result / "weights"), [
        product.statistics(result / f"run_{run}") for run in range(5)
    ]


def main(folder):
    chance, hits = random.Random(50), Counter()
    for ranks in (1, 2):
        whole, cut = folder / f"whole-{ranks}", folder / f"cut-{ranks}"
        for place in (whole, cut):
            run = {"dc_num_shards": [ranks, 1, 1], "checkpoint_interval": 1}
            product.write_system(place, {"ranks_per_node": ranks}, run=run)
        product.harness("run", "system.yml", cwd=whole)

        middle = (
            ["start-up"] * 3 + ["training"] * 11 + ["a checkpoint's write"] * 3 + ["the weights' write"] * 2
        )
        for moment in ["generation"] * 3 + chance.sample(middle, len(middle)) + ["scoring"] * 3:
            # Kills that come too late for their moment fall into the scoring, which is then done again.
            while not _kill_at(cut, moment, chance):
                (product.result_in(cut) / "summary.json").unlink()
                moment = "scoring"
            hits[moment] += 1
        product.harness("run", "system.yml", cwd=cut)
        product.harness("check", "results", cwd=cut)
        assert _trace(cut) == _trace(whole)
    moments = ", ".join(f"{count} in {moment}" for moment, count in hits.items())
    row(f"{hits.total()} kills, on one rank and two", f"same weights and statistics; {moments}")
