"""All randomness: SplitMix64 streams, each named by a seed and the identity of a work item.

Draw i of a stream needs no earlier draw, so results depend on neither the order of work nor a library's
version. docs/workload.md has the definition and test vectors.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

GAMMA = np.uint64(0x9E3779B97F4A7C15)
MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
MIX_2 = np.uint64(0x94D049BB133111EB)


def stream(seed: int, *identity: str | int) -> int:
    """The 64-bit key of a stream."""
    name = "/".join(str(part) for part in (seed, *identity))
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")


def integers(key: int, count: int, start: int = 0) -> NDArray[np.uint64]:
    """Draws `start` to `start + count - 1`."""
    positions = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    state: NDArray[np.uint64] = positions * GAMMA + np.uint64(key)
    state = (state ^ (state >> np.uint64(30))) * MIX_1
    state = (state ^ (state >> np.uint64(27))) * MIX_2
    state ^= state >> np.uint64(31)
    return state


def symmetric(key: int, count: int, start: int = 0) -> NDArray[np.float64]:
    """Uniform in [-1, 1), exactly, from the top 53 bits of each draw."""
    return (integers(key, count, start) >> np.uint64(11)).astype(np.float64) * 2.0**-52 - 1.0


def permutation(key: int, count: int) -> list[int]:
    """0 to `count - 1`, ordered by their draws."""
    return [int(position) for position in np.argsort(integers(key, count), kind="stable")]
