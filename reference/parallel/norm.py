"""GroupNorm with statistics over the whole sample, however it is sharded.

Variances are sums of squared deviations, never a difference of squares. Shards exchange their own count, mean
and sum, and each merges them in the same order, so all get the same bits.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fractalbench.reference.parallel.mesh import Mesh, mesh_of

_SPACE = (2, 3, 4)


@torch.library.custom_op("fractalbench::stack_shards", mutates_args=())
def _stack_shards(tensor: Tensor, handle: int, shards: int) -> Tensor:
    return mesh_of(handle).stack_shards(tensor)


@_stack_shards.register_fake
def _(tensor: Tensor, handle: int, shards: int) -> Tensor:
    return tensor.new_empty((shards, *tensor.shape))


def _of_all_shards(parts: list[Tensor], handle: int, shards: int) -> tuple[Tensor, ...]:
    """Each (N, groups) part becomes (shards, N, groups), in one message."""
    stacked = torch.stack(parts)
    return (_stack_shards(stacked, handle, shards) if shards > 1 else stacked[None]).unbind(1)


def _by_group(per_channel: Tensor, groups: int) -> Tensor:
    """(N, C) summed to (N, groups)."""
    return per_channel.unflatten(1, (groups, -1)).sum(2)


def _by_channel(per_group: Tensor, channels: int) -> Tensor:
    """(N, groups) spread to (N, C, 1, 1, 1)."""
    spread = per_group[:, :, None].expand(-1, -1, channels // per_group.shape[1])
    return spread.reshape(-1, channels, 1, 1, 1)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, handle: int, shards: int
    ) -> Tensor:
        channels, count = x.shape[1], x[0].numel() // groups
        own_mean = _by_group(x.sum(_SPACE, dtype=weight.dtype), groups) / count
        centred = x - _by_channel(own_mean, channels)
        own_squares = _by_group((centred * centred).sum(_SPACE), groups)

        parts = [torch.full_like(own_mean, count), own_mean, own_squares]
        counts, means, squares = _of_all_shards(parts, handle, shards)
        total = counts.sum(0)
        mean = (counts / total * means).sum(0)
        variance = (squares + counts * (means - mean).square()).sum(0) / total
        inverse_deviation = torch.rsqrt(variance + eps)

        scale = _by_channel(inverse_deviation, channels) * weight.view(-1, 1, 1, 1)
        shift = bias.view(-1, 1, 1, 1) + _by_channel(own_mean - mean, channels) * scale
        ctx.save_for_backward(x, weight, mean, inverse_deviation, total)
        ctx.handle, ctx.shards = handle, shards
        y = centred.mul_(scale).add_(shift)
        return y if y.dtype == x.dtype else y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation, total = ctx.saved_tensors
        channels, groups = x.shape[1], mean.shape[1]
        inverse = _by_channel(inverse_deviation, channels)
        centred = x - _by_channel(mean, channels)
        to_bias = gradient.sum(_SPACE, dtype=weight.dtype)
        to_weight = (gradient * centred).sum(_SPACE) * inverse.flatten(1)

        parts = [_by_group(to_bias * weight, groups), _by_group(to_weight * weight, groups)]
        through_mean, through_variance = (
            _by_channel(part.sum(0) / total, channels) * inverse
            for part in _of_all_shards(parts, ctx.handle, ctx.shards)
        )
        to_x = centred.mul_(-through_variance * inverse).sub_(through_mean)
        to_x.addcmul_(gradient, inverse * weight.view(-1, 1, 1, 1))
        return to_x.to(x.dtype), to_weight.sum(0), to_bias.sum(0), None, None, None, None


class MeshGroupNorm(nn.Module):
    """Computes in the precision of its parameters, and answers in that of its input."""

    def __init__(self, plain: nn.GroupNorm, mesh: Mesh) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self._constants = (plain.num_groups, plain.eps, mesh.handle, mesh.layout.shards_per_sample)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Normalise.apply(x, self.weight, self.bias, *self._constants)
        return y
