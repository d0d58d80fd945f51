"""GroupNorm with statistics over the whole sample, however it is sharded.

Variances are means of squared deviations, never a difference of squares. Shards exchange their own mean,
variance and count, and each merges them in the same order, so all get the same bits.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fractalbench.reference.parallel import passes
from fractalbench.reference.parallel.mesh import Mesh, mesh_of


@torch.library.custom_op("fractalbench::stack_shards", mutates_args=())
def _stack_shards(tensor: Tensor, handle: int, shards: int) -> Tensor:
    return mesh_of(handle).stack_shards(tensor)


@_stack_shards.register_fake
def _(tensor: Tensor, handle: int, shards: int) -> Tensor:
    return tensor.new_empty((shards, *tensor.shape))


def _of_all_shards(parts: list[Tensor], handle: int, shards: int) -> Tensor:
    """(N, C) parts become (shards, parts, N, C), in one message."""
    stacked = torch.stack(parts)
    return _stack_shards(stacked, handle, shards) if shards > 1 else stacked[None]


def _by_channel(per_group: Tensor, channels: int) -> Tensor:
    """(N, groups) spread to (N, C)."""
    return per_group[:, :, None].expand(-1, -1, channels // per_group.shape[1]).flatten(1)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, handle: int, shards: int
    ) -> Tensor:
        channels, own = x.shape[1], list(passes.moments(x, weight.dtype))
        parts = _of_all_shards([*own, torch.full_like(own[0], x[0, 0].numel())], handle, shards)
        means, variances, counts = parts.unflatten(3, (groups, -1)).unbind(1)
        total = counts.sum((0, 3), keepdim=True)
        shares = counts / total
        mean = (shares * means).sum((0, 3), keepdim=True)
        variance = (shares * (variances + (means - mean).square())).sum((0, 3))
        mean, inverse = (
            _by_channel(mean[0, :, :, 0], channels),
            _by_channel((variance + eps).rsqrt(), channels),
        )
        ctx.save_for_backward(x, weight, mean, inverse, total)
        ctx.handle, ctx.shards = handle, shards
        return passes.rescale(x, mean, inverse * weight, bias.expand_as(mean))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse, total = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last_3d)
        to_bias, to_weight = passes.gradient_sums(gradient, x, mean)
        to_weight, scale = to_weight * inverse, inverse * weight
        parts = _of_all_shards([to_bias * scale, to_weight * scale * inverse], ctx.handle, ctx.shards)
        by_group = parts.unflatten(3, (total.shape[2], -1)).sum((0, 4)) / total[..., 0]
        offset, slope = (_by_channel(part, x.shape[1]) for part in by_group)
        to_x = passes.input_gradient(gradient, x, mean, scale, offset, slope)
        return to_x, to_weight.sum(0), to_bias.sum(0), None, None, None, None


class MeshGroupNorm(nn.Module):
    """Computes in the precision of its parameters, and answers in that of its input."""

    def __init__(self, plain: nn.GroupNorm, mesh: Mesh) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self._constants = (plain.num_groups, plain.eps, mesh.handle, mesh.layout.shards_per_sample)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Normalise.apply(x, self.weight, self.bias, *self._constants)
        return y
