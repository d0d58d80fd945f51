"""A shard's block, with a layer of its neighbours' voxels around it."""

import torch
from torch import Tensor

from fractalbench.reference.parallel.mesh import Mesh


def with_halo(block: Tensor, mesh: Mesh) -> Tensor:
    """(N, C, D, H, W) grown by one voxel at both ends of each sharded axis; zeros outside the volume."""
    axes = [axis for axis, count in enumerate(mesh.layout.shards) if count > 1]
    if not axes:
        return block
    shape = [size + 2 * (dim - 2 in axes) for dim, size in enumerate(block.shape)]
    grown = torch.empty(shape, dtype=block.dtype, device=block.device, memory_format=torch.channels_last_3d)

    def without_halo(tensor: Tensor, axes: list[int]) -> Tensor:
        for axis in axes:
            tensor = tensor.narrow(2 + axis, 1, block.shape[2 + axis])
        return tensor

    without_halo(grown, axes).copy_(block)
    # Each axis passes on the halos of the axes before it, so edges and corners need no messages.
    for done, axis in enumerate(axes, start=1):
        planes = without_halo(grown, axes[done:]).movedim(1, -1).movedim(1 + axis, 0)
        outgoing, halos = {}, {}
        for step, face, halo in ((-1, planes[1], planes[0]), (1, planes[-2], planes[-1])):
            peer = mesh.layout.neighbour(mesh.rank, axis, step)
            if peer is None:
                halo.zero_()
            else:
                outgoing[peer], halos[peer] = face.contiguous(), halo
        for peer, received in mesh.exchange_halos(outgoing).items():
            halos[peer].copy_(received)
    return grown
