"""Student's t distribution. SciPy has it, but importing that would double the time of `harness check`."""

import math
from functools import cache


def _central(angle: float, degrees: int) -> float:
    """The probability of |T| < sqrt(degrees) tan(angle), which is a finite series for whole degrees."""
    odd, total = degrees % 2, 0.0
    term = math.sin(angle) * math.cos(angle) ** odd
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + total) if odd else total


@cache
def quantile(probability: float, degrees: int) -> float:
    """For a probability over one half."""
    low, high = 0.0, math.pi / 2
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if _central(middle, degrees) < 2 * probability - 1 else (low, middle)
    return math.sqrt(degrees) * math.tan(middle)
