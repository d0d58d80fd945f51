"""What an epoch does, as functions of the settings and the epoch's number, counted from 1."""

import math
from collections.abc import Sequence

from fractalbench.reference import streams
from fractalbench.reference.settings import Settings

# The numbers of the volumes in one step, over all replicas.
GlobalBatch = Sequence[int]


def epoch_order(seed: int, epoch: int, samples: Sequence[int]) -> list[int]:
    return [samples[i] for i in streams.permutation(streams.stream(seed, "order", epoch), len(samples))]


def global_batches(samples: Sequence[int], size: int) -> list[GlobalBatch]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def learning_rate(settings: Settings, epoch: int) -> float:
    """Cosine annealing with warm restarts."""
    start = settings.starting_learning_rate
    floor = settings.min_learning_rate
    if settings.disable_scheduler:
        return start
    elapsed = epoch - 1
    period = settings.T_0
    while elapsed >= period:
        elapsed -= period
        period *= settings.T_mult
    return floor + (start - floor) * (1 + math.cos(math.pi * elapsed / period)) / 2
