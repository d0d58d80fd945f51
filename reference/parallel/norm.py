"""GroupNorm with statistics over the whole sample, however it is sharded.

Variances are means of squared deviations, never a difference of squares. Shards exchange their own mean,
variance and count, and each merges them in the same order, so all get the same bits.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fractalbench.reference.model import passes
from fractalbench.reference.parallel.mesh import Mesh, mesh_of


@torch.library.custom_op("fractalbench::stack_shards", mutates_args=())
def _stack_shards(tensor: Tensor, handle: int, shards: int) -> Tensor:
    return mesh_of(handle).stack_shards(tensor)


@_stack_shards.register_fake
def _(tensor: Tensor, handle: int, shards: int) -> Tensor:
    return tensor.new_empty((shards, *tensor.shape))


def _merge_shards(
    means: Tensor, variances: Tensor, voxels: int, handle: int, shards: int
) -> tuple[Tensor, Tensor, Tensor]:
    """From a block's (N, C) moments to the whole samples', and the number of their voxels."""
    own = torch.stack([means, variances, torch.full_like(means, voxels)])
    means, variances, counts = _stack_shards(own, handle, shards).unbind(1)
    total = counts[:, 0, 0].sum()
    shares = counts / total
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


def _over_samples(tensor: Tensor) -> Tensor:
    return tensor[0] if len(tensor) == 1 else tensor.sum(0)


class _Normalise(torch.autograd.Function):
    """Each small operation here is a kernel launch, eighteen times a step, so there are few."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, handle: int, shards: int
    ) -> Tensor:
        means, variances = passes.moments(x, weight.dtype, eps)
        ctx.handle, ctx.shards, voxels, grouped = handle, shards, None, (len(x), groups, -1)
        if shards > 1:
            means, variances, voxels = _merge_shards(means, variances, x.shape[2:].numel(), handle, shards)
        means = means.view(grouped)
        between, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
        inverse = (variances.view(grouped).mean(2, keepdim=True) + between).rsqrt()
        mean = mean.expand_as(means).contiguous().flatten(1)
        scale = (inverse * weight.view(groups, -1)).flatten(1)
        ctx.save_for_backward(x, mean, scale, inverse, voxels)
        return passes.rescale(x, mean, scale, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, scale, inverse, voxels = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last_3d)
        to_bias, along_x = passes.gradient_sums(gradient, x, mean)
        grouped = (*inverse.shape[:2], -1)
        to_weight = along_x.view(grouped) * inverse
        own = torch.stack([to_bias.view(grouped), to_weight * inverse]) * scale.view(grouped)
        terms = own.mean(3, keepdim=True)
        if ctx.shards > 1:
            terms = _stack_shards(terms, ctx.handle, ctx.shards).sum(0)
        terms = terms.expand_as(own) / (x.shape[2:].numel() if voxels is None else voxels)
        to_x = passes.input_gradient(gradient, x, mean, scale, terms.flatten(2))
        return to_x, _over_samples(to_weight).flatten(), _over_samples(to_bias), None, None, None, None


class MeshGroupNorm(nn.Module):
    """Computes in the precision of its parameters, and answers in that of its input."""

    def __init__(self, plain: nn.GroupNorm, mesh: Mesh) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self._constants = (plain.num_groups, plain.eps, mesh.handle, mesh.layout.shards_per_sample)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Normalise.apply(x, self.weight, self.bias, *self._constants)  # type: ignore[no-untyped-call]
        return y
