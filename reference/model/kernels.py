"""The choice of PyTorch's convolution kernels, for channels-last tensors.

On a CPU, PyTorch sends a batch of one with few channels to its slow fallback, several times slower than
oneDNN, and offers no direct call for oneDNN's weight gradient. These functions are fast at every size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHANNELS_LAST = torch.channels_last_3d
_ONES, _ZEROS = [1, 1, 1], [0, 0, 0]
_VOXELS_PER_THREAD = 4096


def convolve(x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    if x.device.type == "cpu" and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        y = torch.mkldnn_convolution(x, weight, None, padding, _ONES, _ONES, 1)
    else:
        y = F.conv3d(x, weight, padding=padding)
    return y.contiguous(memory_format=CHANNELS_LAST)


def _weight_gradient_by_products(x: Tensor, y_gradient: Tensor, padding: list[int]) -> Tensor:
    """Three shifts of x along the width against three of the gradient along the height are nine taps in one
    matrix product, and the depth is an offset into the rows. A few planes at a time, to stay in the cache."""
    inputs, outputs, threads = x.shape[1], y_gradient.shape[1], torch.get_num_threads()
    depth, height, width = padding
    x = F.pad(x.permute(2, 0, 3, 4, 1), (0, 0, width, width, 0, 0, 0, 0, depth, depth))
    y_gradient = F.pad(y_gradient.permute(2, 0, 3, 4, 1), (0, 0, 0, 0, 2 - height, 2 - height))
    windows, shifted = x.flatten(3).unfold(3, 3 * inputs, inputs), y_gradient.unfold(2, 3, 1).mT
    plane = windows.shape[1:4].numel()
    planes = max(1, threads * _VOXELS_PER_THREAD // plane)
    # The products are narrow and long, so each thread takes a part of their length.
    parts = next(count for count in range(threads, 0, -1) if plane % count == 0)
    sums = x.new_zeros(3, parts, 3 * outputs, 3 * inputs)
    for start in range(0, len(shifted), planes):
        left = shifted[start : start + planes].reshape(parts, -1, 3 * outputs).mT
        right = windows[start : start + planes + 2].contiguous()
        for tap in range(3):
            sums[tap].baddbmm_(left, right[tap : len(right) - 2 + tap].view(parts, -1, 3 * inputs))
    return sums.sum(1).view(3, 3, outputs, 3, inputs).flip(1).permute(2, 4, 0, 1, 3)


def weight_gradient(x: Tensor, y_gradient: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    """Of `y = convolve(x, weight, padding)`."""
    if x.device.type == "cpu" and x.dtype in (torch.float32, torch.float64):
        return _weight_gradient_by_products(x, y_gradient, padding)
    gradient: Tensor = torch.ops.aten.convolution_backward(
        y_gradient, x, weight, None, _ONES, padding, _ONES, False, _ZEROS, 1, [False, True, False]
    )[1]
    return gradient


class MatmulUpsample(nn.Module):
    """Kernel 2 at stride 2 overlaps nowhere, so it is one matrix product over the channels."""

    def __init__(self, plain: nn.ConvTranspose3d) -> None:
        super().__init__()
        assert plain.bias is not None
        self.weight = plain.weight
        self.bias = plain.bias

    def forward(self, x: Tensor) -> Tensor:
        n, _, d, h, w = x.shape
        weight = self.weight.permute(2, 3, 4, 1, 0).flatten(0, 3)
        cubes = F.linear(x.movedim(1, -1), weight, self.bias.repeat(8)).view(n, d, h, w, 2, 2, 2, -1)
        return cubes.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(n, 2 * d, 2 * h, 2 * w, -1).movedim(-1, 1)


class MatmulHead(nn.Module):
    """Kernel 1 is one matrix product over the channels."""

    def __init__(self, plain: nn.Conv3d) -> None:
        super().__init__()
        self.weight = plain.weight
        self.bias = plain.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)
