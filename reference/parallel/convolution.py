"""The 3x3x3 convolution of a sample that may be spread over shards.

The backward pass is the forward pass again, on the output's gradient and the mirrored kernel. So it too needs
only a halo exchange, and the input is kept without its halo: sharding keeps no second copy of an activation.
Each shard's weight gradient is a part of the sum over all shards.

Both passes are custom operators, so torch.compile leaves their communication where it is.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fractalbench.reference.model import kernels
from fractalbench.reference.model.kernels import CHANNELS_LAST
from fractalbench.reference.parallel.halo import with_halo
from fractalbench.reference.parallel.mesh import Mesh, mesh_of


def _padding(mesh: Mesh) -> list[int]:
    return [int(count == 1) for count in mesh.layout.shards]


def _mirrored(weight: Tensor) -> Tensor:
    return weight.transpose(0, 1).flip(2, 3, 4).contiguous(memory_format=CHANNELS_LAST)


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=CHANNELS_LAST)


@torch.library.custom_op("fractalbench::convolve", mutates_args=())
def _convolve(x: Tensor, weight: Tensor, handle: int) -> Tensor:
    mesh = mesh_of(handle)
    return kernels.convolve(with_halo(x, mesh), weight, _padding(mesh))


@_convolve.register_fake
def _(x: Tensor, weight: Tensor, handle: int) -> Tensor:
    return _empty(x, x.shape[0], weight.shape[0], *x.shape[2:])


@torch.library.custom_op("fractalbench::convolve_backward", mutates_args=())
def _convolve_backward(gradient: Tensor, x: Tensor, weight: Tensor, handle: int, to_x: bool) -> list[Tensor]:
    """The weight's gradient, and the input's if `to_x`."""
    mesh = mesh_of(handle)
    grown = with_halo(gradient.contiguous(memory_format=CHANNELS_LAST), mesh)
    mirrored, padding = _mirrored(weight), _padding(mesh)
    to_weight = _mirrored(kernels.weight_gradient(grown, x, mirrored, padding))
    return [to_weight, kernels.convolve(grown, mirrored, padding)] if to_x else [to_weight]


@_convolve_backward.register_fake
def _(gradient: Tensor, x: Tensor, weight: Tensor, handle: int, to_x: bool) -> list[Tensor]:
    return [_empty(tensor, *tensor.shape) for tensor in ((weight, x) if to_x else (weight,))]


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    x, weight, ctx.handle = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
    x, weight = ctx.saved_tensors
    to_weight, *to_x = _convolve_backward(gradient, x, weight, ctx.handle, ctx.needs_input_grad[0])
    return to_x[0] if to_x else None, to_weight, None


_convolve.register_autograd(_backward, setup_context=_remember)


class MeshConvolution(nn.Module):
    def __init__(self, plain: nn.Conv3d, mesh: Mesh) -> None:
        super().__init__()
        self.weight = plain.weight
        self._handle = mesh.handle

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        x = x.to(dtype).contiguous(memory_format=CHANNELS_LAST)
        y: Tensor = _convolve(x, self.weight.to(dtype), self._handle)
        return y
