"""The parts of `make gpu`. Each can run alone, and ends within nine minutes.

Data sets and runs stay in one folder. A part that ran out of time continues when it is given again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import row
from fractalbench.reference.runtime.stop import EXIT_STATUS
from support import product

# A stop signal comes first, and the rest of the nine minutes is for the checkpoint.
STOP_AFTER_S = 8 * 60
KILL_AFTER_S = 55
DEVICE = "cuda"
MEDIUM = "medium"
LARGE = "large"
RIVALS = ("reference", "reference, compiled", "plain", "plain, compiled")


def _within_the_limit(*words, cwd):
    """Returns the command's exit status. Only the command gets the signal, and passes it on to its ranks."""
    limit = ("timeout", "--foreground", "--preserve-status", f"--kill-after={KILL_AFTER_S}", STOP_AFTER_S)
    return subprocess.run([str(word) for word in (*limit, *words)], cwd=cwd).returncode


def tests(folder):
    return _within_the_limit(sys.executable, "-m", "pytest", "-m", "gpu", cwd=product.ROOT)


def steps(folder):
    """A step of medium against plain PyTorch."""
    program = f"from benchmarks import gpu; gpu.time_steps({str(folder)!r}, {MEDIUM!r}, {DEVICE!r})"
    return _within_the_limit(sys.executable, "-c", program, cwd=product.ROOT / "tests")


def time_steps(folder, problem, device):
    from benchmarks.steps import step_times
    from support import workload

    few = {"n_instances_used_per_fractal": 3, "input": "sparse", "device": device}
    job = workload.with_data(
        workload.make_job(Path(folder, "steps"), Path(folder, "datasets"), problem, **few)
    )
    (times,) = step_times([job], device, RIVALS, steps=10, rounds=5)
    for rival, seconds in times.items():
        row(f"a step of {problem}: {rival}", f"{1000 * seconds:.1f} ms")


def _train(folder, problem, run_dir, *more):
    flags = product.flags({"problem": problem, "device": DEVICE, "input": "sparse", "run_dir": run_dir})
    return _within_the_limit(product.HARNESS, "train", *flags, *more, cwd=folder)


def seeds(folder):
    """Ten seeds of medium, which make a convergence point."""
    status = _train(folder, MEDIUM, "seeds", "--training-seed", *range(1, 11))
    return status or subprocess.run([product.HARNESS, "calibrate", "seeds"], cwd=folder).returncode


def campaign(folder):
    """The five scored runs of medium."""
    product.write_system(folder, {"name": "one-gpu", "device": DEVICE}, problem=MEDIUM)
    return _within_the_limit(product.HARNESS, "run", "system.yml", cwd=folder)


def rank(folder):
    """One interior rank of full on 24 x [4, 8, 8]."""
    words = (sys.executable, "-m", "benchmarks.one_rank", f"device={DEVICE}")
    return _within_the_limit(*words, cwd=product.ROOT / "tests")


def large(folder):
    """large on one GPU of 80 GB, toward the target."""
    return _train(folder, LARGE, "large")


PARTS = {part.__name__: part for part in (tests, steps, seeds, campaign, rank, large)}


def run_parts(names, folder):
    """Returns whether none failed."""
    folder.mkdir(parents=True, exist_ok=True)
    statuses = {name: PARTS[name](folder.resolve()) for name in names}
    for name, status in statuses.items():
        known = {0: "done", EXIT_STATUS: "out of time; give it again to continue"}
        row(name, known.get(status, f"failed with status {status}"))
    return set(statuses.values()) <= {0, EXIT_STATUS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--folder", type=Path, default=product.ROOT / "runs/gpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(sorted(unknown))}. Choose from {', '.join(PARTS)}.")
    import torch

    if not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no CUDA or ROCm device.")
    sys.exit(not run_parts(arguments.parts, arguments.folder))
