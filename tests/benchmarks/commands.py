"""The commands that people wait for."""

import json

from benchmarks.timing import medians, peak_of, row
from fractalbench.harness.terminal.text import size
from support.forgery import variant
from support.product import HARNESS, ROOT, harness

RESULT = ROOT / "results/fractalbench/results/two-cores/tiny"


def _seconds(*words, rounds=7):
    return medians({"only": lambda: harness(*words, cwd=ROOT)}, rounds, warm_up=rounds > 1)["only"]


def main(folder):
    for what, words, target in (
        ("`harness --help`", ["--help"], "0.5 s"),
        ("`harness validate`, tiny", ["validate", "system.yml"], "0.5 s"),
        ("`harness validate`, full on 6,144 ranks", ["validate", "docs/examples/slurm-amd.yml"], "2 s"),
        ("`harness check`, one result", ["check", RESULT], "1 s"),
    ):
        row(what, f"{_seconds(*words):.2f} s", target)

    for number in range(1000):
        variant(RESULT, folder / "many", system=f"system-{number}")
    row("`harness check`, 1,000 results", f"{_seconds('check', folder / 'many', rounds=1):.0f} s", "60 s")

    record = json.dumps({"time_ms": 1, "key": "tracked_stats", "value": {"loss": 0.5}, "metadata": {}})
    filler = f"{'NCCL INFO ' * 10}\n:::MLLOG {record}\n"
    (folder / "large.txt").write_text(
        (RESULT / "result_0.txt").read_text() + filler * (200_000_000 // len(filler))
    )
    row(
        "`harness check`, a log of 200 MB", size(peak_of(HARNESS, "check", "large.txt", cwd=folder)), "300 MB"
    )
