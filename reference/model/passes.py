"""GroupNorm's passes over a block. All but the (N, C, D, H, W) block and its gradient is (N, C).

Written with plain operations, a 16-bit block would be copied to fp32 several times. A compiler fuses those
copies away. Without one, the kernels behind SyncBatchNorm do the same for a sample on a CUDA device.
"""

from functools import cache

import torch
from torch import Tensor

_SPACE = (2, 3, 4)


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling()


def _spread(per_channel: Tensor) -> Tensor:
    return per_channel[:, :, None, None, None]


def _tables(x: Tensor) -> Tensor:
    """(N, voxels, C). The kernels take their channels-last path for a table, but not for five axes."""
    return x.movedim(1, -1).flatten(1, 3)


def _stacked(samples: list[Tensor]) -> Tensor:
    return samples[0][None] if len(samples) == 1 else torch.stack(samples)


def _block(tables: list[Tensor], like: Tensor) -> Tensor:
    """Detached, since a custom function must not answer with a view that the ReLU then changes in place."""
    return _stacked(tables).view(len(tables), *like.shape[2:], -1).movedim(-1, 1).detach()


@cache
def _ones(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(count, dtype=dtype, device=device)


def moments(x: Tensor, dtype: torch.dtype, eps: float) -> tuple[Tensor, Tensor]:
    """The mean, and eps more than the mean squared deviation from it."""
    if _has_kernels(x):
        pairs = [torch.batch_norm_stats(table, eps) for table in _tables(x)]
        return _stacked([pair[0] for pair in pairs]), _stacked([pair[1] for pair in pairs]).pow(-2)
    if torch.compiler.is_compiling():
        variance, mean = torch.var_mean(x.to(dtype), _SPACE, correction=0)
        return mean, variance + eps
    mean = x.mean(_SPACE, dtype=dtype)
    return mean, (x - _spread(mean)).square_().mean(_SPACE) + eps


def rescale(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """(x - mean) * scale + shift, in the type of x. The shift is (C,)."""
    if _has_kernels(x):
        rows = zip(_tables(x), mean, scale, strict=True)
        return _block([torch.batch_norm_elemt(row[0], None, shift, *row[1:], 0) for row in rows], x)
    y = torch.addcmul(_spread(shift - mean * scale), x, _spread(scale))
    return y if y.dtype == x.dtype else y.to(x.dtype)


def gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Of the gradient, and of its product with x - mean."""
    if _has_kernels(x):
        ones = _ones(x.shape[1], mean.dtype, x.device)
        rows = zip(_tables(gradient), _tables(x), mean, strict=True)
        pairs = [torch.batch_norm_backward_reduce(*row, ones, ones, True, False, False) for row in rows]
        return _stacked([pair[0] for pair in pairs]), _stacked([pair[1] for pair in pairs])
    return gradient.sum(_SPACE, dtype=mean.dtype), (x - _spread(mean)).mul_(gradient).sum(_SPACE)


def input_gradient(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, terms: Tensor) -> Tensor:
    """gradient * scale - terms[0] - (x - mean) * terms[1], in the type of x."""
    if _has_kernels(x):
        # The kernel multiplies all three by the scale, so that must not be zero.
        scale = scale.masked_fill(scale == 0, 1e-20)
        ones, count = _ones(x.shape[1], mean.dtype, x.device), _ones(1, torch.int32, x.device)
        rows = zip(_tables(gradient), _tables(x), mean, scale, *(terms / scale), strict=True)
        kernel = torch.batch_norm_backward_elemt
        return _block([kernel(dy, table, m, ones, s, a, b, count) for dy, table, m, s, a, b in rows], x)
    offset, slope = terms
    through_statistics = torch.addcmul(_spread(mean * slope - offset), x, _spread(-slope))
    return through_statistics.addcmul_(gradient, _spread(scale)).to(x.dtype)
