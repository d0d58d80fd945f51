"""The chaos game, compiled.

Every operation is IEEE double precision in the written order. Without fast-math LLVM neither reorders nor
fuses them, so the bits are the same on any processor. The kernels release the GIL; the caller's threads run
them side by side. They are not cached on disk, so a read-only installation works.

`maps` is (2, 12): for each map the rows of A, then b. `threshold` is the draw below which map 0 is taken.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fractalbench.reference.streams import GAMMA, MIX_1, MIX_2

Floats = NDArray[np.float64]
Keys = NDArray[np.uint64]

RUNAWAY = 1e10
LAYER_BITS = np.uint64(8)


@njit(inline="always")
def _next_point(
    maps: Floats, threshold: np.uint64, key: np.uint64, draw: int, x: float, y: float, z: float
) -> tuple[float, float, float]:
    state = key + np.uint64(draw + 1) * GAMMA
    state = (state ^ (state >> np.uint64(30))) * MIX_1
    state = (state ^ (state >> np.uint64(27))) * MIX_2
    m = np.uint64((state ^ (state >> np.uint64(31))) >> np.uint64(11) >= threshold)
    return (
        (maps[m, 0] * x + maps[m, 1] * y) + (maps[m, 2] * z + maps[m, 9]),
        (maps[m, 3] * x + maps[m, 4] * y) + (maps[m, 5] * z + maps[m, 10]),
        (maps[m, 6] * x + maps[m, 7] * y) + (maps[m, 8] * z + maps[m, 11]),
    )


@njit(nogil=True)
def survey(maps: Floats, threshold: np.uint64, key: np.uint64, points: int) -> tuple[bool, Floats]:
    """Whether the game stays bounded, and for each axis its minimum, maximum and sum: (3, 3)."""
    x = y = z = low_x = low_y = low_z = high_x = high_y = high_z = sum_x = sum_y = sum_z = 0.0
    for draw in range(points - 1):
        x, y, z = _next_point(maps, threshold, key, draw, x, y, z)
        # Written so that NaN fails it.
        if not (abs(x) <= RUNAWAY and abs(y) <= RUNAWAY and abs(z) <= RUNAWAY):
            return False, np.zeros((3, 3))
        low_x, low_y, low_z = min(low_x, x), min(low_y, y), min(low_z, z)
        high_x, high_y, high_z = max(high_x, x), max(high_y, y), max(high_z, z)
        sum_x, sum_y, sum_z = sum_x + x, sum_y + y, sum_z + z
    return True, np.array(((low_x, low_y, low_z), (high_x, high_y, high_z), (sum_x, sum_y, sum_z)))


@njit(nogil=True)
def squared_deviations(
    maps: Floats, threshold: np.uint64, key: np.uint64, points: int, mean: Floats
) -> tuple[float, float, float]:
    x = y = z = sum_x = sum_y = sum_z = 0.0
    for draw in range(points):
        dx, dy, dz = x - mean[0], y - mean[1], z - mean[2]
        sum_x, sum_y, sum_z = sum_x + dx * dx, sum_y + dy * dy, sum_z + dz * dz
        x, y, z = _next_point(maps, threshold, key, draw, x, y, z)
    return sum_x, sum_y, sum_z


@njit(nogil=True)
def voxelise(
    maps: Floats,
    threshold: np.uint64,
    key: np.uint64,
    centre: Floats,
    scale: float,
    edge: int,
    layer: np.uint64,
    out: Keys,
) -> None:
    """Replay a bounded game, writing (voxel index << 8 | layer) for each of `out.size` points."""
    x = y = z = 0.0
    half, last = edge / 2, edge - 1
    for draw in range(out.size):
        i = min(max(int((x - centre[0]) * scale + half), 0), last)
        j = min(max(int((y - centre[1]) * scale + half), 0), last)
        k = min(max(int((z - centre[2]) * scale + half), 0), last)
        out[draw] = np.uint64((i * edge + j) * edge + k) << LAYER_BITS | layer
        x, y, z = _next_point(maps, threshold, key, draw, x, y, z)


@njit(nogil=True)
def keep_top_layer(keys: Keys) -> int:
    """Move the last of each voxel's sorted keys to the front, and return how many there are."""
    kept = 0
    for position in range(keys.size):
        if position + 1 == keys.size or keys[position] >> LAYER_BITS != keys[position + 1] >> LAYER_BITS:
            keys[kept] = keys[position]
            kept += 1
    return kept
