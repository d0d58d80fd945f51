"""Timing rivals against each other, and printing what came of it."""

import statistics
import time
from contextlib import suppress

import psutil

from support import product


def medians(rivals, rounds, warm_up=1, before=lambda: None):
    """Seconds for each callable. They take turns, so that a drift of the machine reaches all alike."""
    seconds = {name: [] for name in rivals}
    for _ in range(warm_up + rounds):
        for name, work in rivals.items():
            before()
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def peak_of(*words, cwd):
    """Runs a command, and returns the most bytes that all its processes held at once."""
    child, peak = product.start("sh", "-c", 'exec "$@" >output.txt', "sh", *words, cwd=cwd), 0
    while child.poll() is None:
        with suppress(psutil.Error):
            top = psutil.Process(child.pid)
            peak = max(peak, sum(one.memory_info().rss for one in (top, *top.children(recursive=True))))
        time.sleep(0.1)
    assert child.returncode == 0, child.stdout.read()
    return peak


def row(what, measured, target=""):
    print(f"| {what} | {measured} | {target} |", flush=True)
