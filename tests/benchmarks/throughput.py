"""Checking a throughput result of 2,048 instances, whose logs are copies of the published ones of medium."""

import random
import time

from benchmarks.timing import peak_of, row
from fractalbench.harness.terminal.text import size
from support.instances import throughput_result
from support.product import HARNESS

INSTANCES = 2048


def main(folder):
    chance = random.Random(0)
    result = throughput_result(folder, INSTANCES, per_node=4, pace=lambda _: chance.gauss(1, 0.01))
    began = time.perf_counter()
    peak = peak_of(HARNESS, "check", result, cwd=folder)
    seconds = time.perf_counter() - began
    row(f"`harness check`, {INSTANCES:,} instances", f"{seconds:.0f} s, {size(peak)}", "60 s, 1 GiB")
