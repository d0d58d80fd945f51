"""GroupNorm's passes over a block. All but the (N, C, D, H, W) block and its gradient is (N, C).

Written with plain operations, a 16-bit block would be copied to fp32 several times. A compiler fuses those
copies away. Without one, the kernels behind SyncBatchNorm do the same for a sample on a CUDA device.
"""

import torch
from torch import Tensor

_SPACE = (2, 3, 4)


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling()


def _spread(per_channel: Tensor) -> Tensor:
    return per_channel[:, :, None, None, None]


def _joined(samples: list[Tensor]) -> Tensor:
    return samples[0] if len(samples) == 1 else torch.cat(samples)


def moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mean, and the mean squared deviation from it."""
    if _has_kernels(x):
        means, variances = zip(
            *(torch.batch_norm_update_stats(one, None, None, 0) for one in x.split(1)), strict=True
        )
        return torch.stack(means), torch.stack(variances)
    if torch.compiler.is_compiling():
        variance, mean = torch.var_mean(x.to(dtype), _SPACE, correction=0)
        return mean, variance
    mean = x.mean(_SPACE, dtype=dtype)
    return mean, (x - _spread(mean)).square_().mean(_SPACE)


def rescale(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """(x - mean) * scale + shift, in the type of x."""
    if _has_kernels(x):
        rows = zip(x.split(1), shift, mean, scale, strict=True)
        return _joined([torch.batch_norm_elemt(one, None, *factors, 0) for one, *factors in rows])
    y = torch.addcmul(_spread(shift - mean * scale), x, _spread(scale))
    return y if y.dtype == x.dtype else y.to(x.dtype)


def gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Of the gradient, and of its product with x - mean."""
    if _has_kernels(x):
        ones, rows = torch.ones_like(mean[0]), zip(gradient.split(1), x.split(1), mean, strict=True)
        sums = [torch.batch_norm_backward_reduce(*row, ones, ones, True, False, False) for row in rows]
        return torch.stack([pair[0] for pair in sums]), torch.stack([pair[1] for pair in sums])
    return gradient.sum(_SPACE, dtype=mean.dtype), (x - _spread(mean)).mul_(gradient).sum(_SPACE)


def input_gradient(
    gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, offset: Tensor, slope: Tensor
) -> Tensor:
    """gradient * scale - offset - (x - mean) * slope, in the type of x."""
    if _has_kernels(x):
        # The kernel multiplies all three terms by the scale, so that must not be zero.
        scale = scale.abs().clamp_(min=1e-20).copysign_(scale)
        ones, count = torch.ones_like(mean[0]), x.new_ones(1, dtype=torch.int32)
        rows = zip(gradient.split(1), x.split(1), mean, scale, offset / scale, slope / scale, strict=True)
        return _joined([torch.batch_norm_backward_elemt(*row[:3], ones, *row[3:], count) for row in rows])
    through_statistics = torch.addcmul(_spread(mean * slope - offset), x, _spread(-slope))
    return through_statistics.addcmul_(gradient, _spread(scale)).to(x.dtype)
