"""Timing rivals against each other, and printing what came of it."""

import statistics
import time


def medians(rivals, rounds):
    """Seconds for each callable. They take turns, so that a drift of the machine reaches all alike."""
    seconds = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, work in rivals.items():
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def row(what, measured, target=""):
    print(f"| {what} | {measured} | {target} |", flush=True)
