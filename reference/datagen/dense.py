"""The dense form of a volume: a .npy array of cubic bricks, each with its image and its mask.

One copy serves every sharding: a rank reads the bricks that its box touches, neighbours in one read.
"""

import io
import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fractalbench.reference.datagen.sparse import Image, Labels, SparseVolume
from fractalbench.reference.layout import Box
from fractalbench.reference.runtime.errors import RunError

_HEADER_BYTES = 256
_SLAB_BYTES = 1 << 19


def brick_edge(edge: int) -> int:
    """Divides every shard boundary of the six problems."""
    return min(32, edge // 8)


@cache
def _brick_type(edge: int) -> np.dtype[Any]:
    cube = (brick_edge(edge),) * 3
    return np.dtype([("image", "<f4", (*cube, 3)), ("mask", "|u1", cube)])


def _header(edge: int) -> bytes:
    """Written here because the padding of NumPy's own header depends on its version."""
    brick, count = brick_edge(edge), edge // brick_edge(edge)
    fields = [("image", "<f4", (brick, brick, brick, 3)), ("mask", "|u1", (brick, brick, brick))]
    text = str({"descr": fields, "fortran_order": False, "shape": (count,) * 3})
    length = _HEADER_BYTES - 10
    return b"\x93NUMPY\x01\x00" + length.to_bytes(2, "little") + text.ljust(length - 1).encode() + b"\n"


def chunks(volume: SparseVolume, colours: Image) -> Iterator[memoryview]:
    """The bytes of the file, a row of bricks at a time. Each chunk is valid until the next."""
    brick = brick_edge(volume.edge)
    row = np.zeros(volume.edge // brick, _brick_type(volume.edge))
    yield memoryview(_header(volume.edge))
    for depth, height in itertools.product(range(0, volume.edge, brick), repeat=2):
        d, h, w, labels = volume.rows(range(depth, depth + brick), range(height, height + brick))
        where = (w // brick, d, h, w % brick)
        row["image"][where], row["mask"][where] = colours[labels], labels
        yield row.view(np.uint8).data
        row["image"][where], row["mask"][where] = 0, 0


def read_box(path: Path, edge: int, box: Box, image: Image, mask: Labels) -> int:
    """Fill a (D, H, W, 3) image and a (D, H, W) mask with a box. Returns the bytes read."""
    brick, count, kind = brick_edge(edge), edge // brick_edge(edge), _brick_type(edge)
    layers, rows, columns = (range(axis.start // brick, -(-axis.stop // brick)) for axis in box)
    layer_bytes = len(rows) * len(columns) * kind.itemsize
    buffer = np.empty((max(1, _SLAB_BYTES // layer_bytes), len(rows), len(columns)), kind)
    with open(path, "rb", buffering=0) as file:
        for layer in layers[:: len(buffer)]:
            slab = buffer[: layers.stop - layer]
            # Whole rows follow each other in the file, and so do whole layers.
            apart = 2 if len(columns) < count else 1 if len(rows) < count else 0
            for place in np.ndindex(slab.shape[:apart]):
                d, h = (*place, 0, 0)[:2]
                offset = (((layer + d) * count + rows.start + h) * count + columns.start) * kind.itemsize
                _read_exactly(file, _HEADER_BYTES + offset, slab[place].reshape(-1).view(np.uint8).data)
            corner = (layer * brick, rows.start * brick, columns.start * brick)
            _copy_slab(slab["image"], corner, box, image)
            _copy_slab(slab["mask"], corner, box, mask)
    return len(layers) * layer_bytes


def _read_exactly(file: io.FileIO, offset: int, buffer: memoryview) -> None:
    file.seek(offset)
    while buffer:
        if not (size := file.readinto(buffer)):
            raise RunError(f"{file.name} is truncated. Run again to have it rebuilt.")
        buffer = buffer[size:]


def _copy_slab(bricks: NDArray[Any], corner: tuple[int, ...], box: Box, out: NDArray[Any]) -> None:
    """Copy what lies in the box of (layers, rows, columns, b, b, b, ...) bricks that start at `corner`."""
    shape = tuple(count * bricks.shape[3] for count in bricks.shape[:3])
    source, target = [], []
    for start, size, axis in zip(corner, shape, box, strict=True):
        low, high = max(start, axis.start), min(start + size, axis.stop)
        source.append(slice(low - start, high - start))
        target.append(slice(low - axis.start, high - axis.start))
    voxels = bricks.transpose(0, 3, 1, 4, 2, 5, *range(6, bricks.ndim))
    part = out[tuple(target)]
    if part.shape[:3] == shape:
        part.reshape(voxels.shape)[...] = voxels
    else:
        part[...] = voxels.reshape(shape + out.shape[3:])[tuple(source)]
