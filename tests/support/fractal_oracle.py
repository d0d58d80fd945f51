"""The data set as docs/workload.md defines it, written plainly. It shares no code with the reference."""

import hashlib
from functools import cache

import numpy as np

MASK = 2**64 - 1


def draws(*name):
    """SplitMix64, one state after another."""
    state = int(hashlib.sha256("/".join(map(str, name)).encode()).hexdigest()[:16], 16)
    while True:
        state = z = (state + 0x9E3779B97F4A7C15) & MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
        yield z ^ z >> 31


def shuffled(items, *name):
    return [item for _, item in sorted(zip(draws(*name), items, strict=False), key=lambda pair: pair[0])]


def candidate(seed, number):
    source = draws(seed, "candidate", number)
    maps = [[(next(source) >> 11) / 2**52 - 1 for _ in range(12)] for _ in range(2)]
    first, second = (abs(np.linalg.det(np.reshape(numbers[:9], (3, 3)))) for numbers in maps)
    return maps, float(first / (first + second))


def play(maps, probability, count, *name):
    """The points, or None if they run away."""
    points, source = [(0.0, 0.0, 0.0)], draws(*name)
    while len(points) < count:
        m, (x, y, z) = maps[(next(source) >> 11) / 2**53 >= probability], points[-1]
        points.append(
            (
                (m[0] * x + m[1] * y) + (m[2] * z + m[9]),
                (m[3] * x + m[4] * y) + (m[5] * z + m[10]),
                (m[6] * x + m[7] * y) + (m[8] * z + m[11]),
            )
        )
        if max(map(abs, points[-1])) > 1e10:
            return None
    return np.array(points)


def is_accepted(seed, number):
    points = play(*candidate(seed, number), 65_536, seed, "search", number)
    return points is not None and bool(((points * 2 / np.ptp(points, axis=0)).var(axis=0) > 0.15).all())


@cache
def accepted(seed, count):
    """The numbers of the first candidates that pass."""
    found, number = [], 0
    while len(found) < count:
        found += [number] * is_accepted(seed, number)
        number += 1
    return found


def voxels(seed, category, number, instance, edge):
    """Of an instance of the category that is candidate `number`."""
    maps, probability = candidate(seed, number)
    column, choice = divmod(instance - 1, 12)
    factor = [n / 10 for n in range(4, 17) if n != 10][choice] if instance else 1
    for weight in (factor, *(1 + part * (factor - 1) for part in (0.5, 0.25, 0.1, 0))):
        scaled = [[value * weight if n == column else value for n, value in enumerate(m)] for m in maps]
        points = play(scaled, probability, edge**3 // 256, seed, "instance", category, instance)
        if points is not None:
            break
    low, high = points.min(axis=0), points.max(axis=0)
    cells = np.floor((points - (low + high) / 2) * (edge / (high - low).max()) + edge / 2)
    return tuple(cells.clip(0, edge - 1).astype(int).T)


def mask(seed, categories, volume, edge):
    drawn = [(c, i) for c in range(categories) for i in shuffled(range(145), seed, "draw", c)[:144]]
    labels = np.zeros((edge,) * 3, np.uint8)
    for category, instance in shuffled(drawn, seed, "shuffle")[3 * volume : 3 * volume + 3]:
        labels[voxels(seed, category, accepted(seed, categories)[category], instance, edge)] = category + 1
    return labels
