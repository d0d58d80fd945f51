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
# Points that are played in one go, between checks or before they are turned into voxels.
_STRETCH = 1024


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


@njit(inline="always")
def _lower(a: float, b: float) -> float:
    """One instruction, which `min` is not."""
    return a if a < b else b


@njit(inline="always")
def _higher(a: float, b: float) -> float:
    return a if a > b else b


@njit(inline="always")
def _cell(value: float, centre: float, scale: float, edge: int) -> np.int32:
    return np.int32(_higher(_lower((value - centre) * scale + edge / 2, edge - 1.0), 0.0))


@njit(nogil=True)
def survey(maps: Floats, threshold: np.uint64, key: np.uint64, points: int) -> tuple[bool, Floats]:
    """Whether the game stays bounded, and for each axis its minimum, maximum and sum: (3, 3)."""
    x = y = z = low_x = low_y = low_z = high_x = high_y = high_z = sum_x = sum_y = sum_z = 0.0
    for start in range(0, points - 1, _STRETCH):
        for draw in range(start, min(start + _STRETCH, points - 1)):
            x, y, z = _next_point(maps, threshold, key, draw, x, y, z)
            low_x, low_y, low_z = _lower(x, low_x), _lower(y, low_y), _lower(z, low_z)
            high_x, high_y, high_z = _higher(x, high_x), _higher(y, high_y), _higher(z, high_z)
            sum_x, sum_y, sum_z = sum_x + x, sum_y + y, sum_z + z
        # A NaN passes every comparison by, but stays in the sums.
        if max(-low_x, -low_y, -low_z, high_x, high_y, high_z) > RUNAWAY or np.isnan(sum_x + sum_y + sum_z):
            return False, np.zeros((3, 3))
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
) -> int:
    """Replay a bounded game of `out.size` points, writing (voxel index << 8 | layer). Returns how many.

    Most points fall into a voxel that was hit before. A table of recent keys leaves out most such repeats.
    """
    x = y = z = 0.0
    bits = np.uint64(min(18, int(np.log2(edge)) * 2 - 1))
    recent = np.full(1 << bits, ~np.uint64(0))
    stretch = np.empty((3, _STRETCH))
    keys = np.empty(_STRETCH, np.uint64)
    centre_x, centre_y, centre_z = centre
    count = 0
    for start in range(0, out.size, _STRETCH):
        # Three short loops, as only the first must go point by point.
        length = min(_STRETCH, out.size - start)
        for n in range(length):
            stretch[0, n], stretch[1, n], stretch[2, n] = x, y, z
            x, y, z = _next_point(maps, threshold, key, start + n, x, y, z)
        for n in range(length):
            depth = _cell(stretch[0, n], centre_x, scale, edge)
            height = _cell(stretch[1, n], centre_y, scale, edge)
            width = _cell(stretch[2, n], centre_z, scale, edge)
            index = (depth * edge + height) * edge + width
            keys[n] = np.uint64(index) << LAYER_BITS | layer
        for found in keys[:length]:
            slot = found * GAMMA >> np.uint64(64) - bits
            # Always written, and kept by counting it, which needs no branch.
            out[np.uint64(count)] = found
            count += recent[slot] != found
            recent[slot] = found
    return count


@njit(nogil=True)
def keep_top_layer(keys: Keys) -> int:
    """Move the last of each voxel's sorted keys to the front, and return how many there are."""
    kept = 0
    for position in range(keys.size):
        if position + 1 == keys.size or keys[position] >> LAYER_BITS != keys[position + 1] >> LAYER_BITS:
            keys[kept] = keys[position]
            kept += 1
    return kept
