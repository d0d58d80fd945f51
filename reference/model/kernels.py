"""Which of PyTorch's kernels compute a convolution and its gradients. Tensors are channels last.

An accelerator gets those of nn.Conv3d. On a CPU, PyTorch sends a batch of one with few channels to a fallback
that is several times slower than oneDNN, and oneDNN's weight gradient is slower than matrix products.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHANNELS_LAST = torch.channels_last_3d
_ONES = [1, 1, 1]
_ZEROS = [0, 0, 0]
# Of the weight gradient's matrix products: what stays in a core's cache, and what is too narrow to be fast.
_VOXELS_PER_THREAD = 8192
_MIN_CHANNELS = 4


def _uses_onednn(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def convolve(x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    if _uses_onednn(x):
        y = torch.mkldnn_convolution(x, weight, None, padding, _ONES, _ONES, 1)
    else:
        y = F.conv3d(x, weight, padding=padding)
    return y.contiguous(memory_format=CHANNELS_LAST)


def input_gradient(x: Tensor, grad_output: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    """Of `convolve(x, weight, padding)`."""
    if _uses_onednn(x):
        grad_input: Tensor = torch.ops.mkldnn._convolution_transpose_pointwise(
            grad_output, weight, None, padding, _ZEROS, _ONES, _ONES, 1, "none", [], ""
        )
    else:
        grad_input = torch.ops.aten.convolution_backward(
            grad_output, x, weight, None, _ONES, padding, _ONES, False, _ZEROS, 1, [True, False, False]
        )[0]
    return grad_input.contiguous(memory_format=CHANNELS_LAST)


def weight_gradient(x: Tensor, grad_output: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    """Of `convolve(x, weight, padding)`."""
    if x.device.type == "cpu" and x.dtype in (torch.float32, torch.float64) and x.shape[1] >= _MIN_CHANNELS:
        grad_weight = _weight_gradient_by_products(x, grad_output, padding)
    else:
        grad_weight = torch.ops.aten.convolution_backward(
            grad_output, x, weight, None, _ONES, padding, _ONES, False, _ZEROS, 1, [False, True, False]
        )[1]
    return grad_weight.contiguous(memory_format=CHANNELS_LAST)


def _weight_gradient_by_products(x: Tensor, grad_output: Tensor, padding: list[int]) -> Tensor:
    """Three shifts of x along the width against three of the gradient along the height are nine taps in one
    matrix product, and the depth is an offset into the rows. A few planes at a time, to stay in the cache."""
    inputs = x.shape[1]
    outputs = grad_output.shape[1]
    # From here on, tensors are (D, N, H, W, C).
    x = x.permute(2, 0, 3, 4, 1)
    grad_output = grad_output.permute(2, 0, 3, 4, 1)
    _, samples, height, _, _ = x.shape
    width = grad_output.shape[3]

    threads = torch.get_num_threads()
    plane = samples * height * width
    planes = max(1, threads * _VOXELS_PER_THREAD // plane)
    # Where the products are narrow and long, each thread takes a part of their length.
    most_parts = min(threads, max(1, len(x) * plane // (16 * inputs)))
    parts = next(count for count in range(most_parts, 0, -1) if plane % count == 0)
    sums = x.new_zeros(3, parts, 3 * outputs, 3 * inputs)
    for start in range(0, len(x), planes):
        right = _shifts(x[start : start + planes], 3, [tap - padding[2] for tap in range(3)], width)
        first = max(0, start + padding[0] - 2)
        near = grad_output[first : start + planes + padding[0]]
        left = _shifts(near, 2, [padding[1] - tap for tap in range(3)], height)
        for tap in range(3):
            right_part, left_part = _overlap(right, left, 0, start + padding[0] - tap - first)
            rows = len(left_part) * plane // parts
            sums[tap].baddbmm_(
                left_part.view(parts, rows, 3 * outputs).mT, right_part.view(parts, rows, 3 * inputs)
            )
    taps = sums.sum(1) if parts > 1 else sums
    return taps.view(3, 3, outputs, 3, inputs).permute(2, 4, 0, 1, 3)


def _shifts(block: Tensor, dim: int, offsets: list[int], length: int) -> Tensor:
    """(D, N, H, W, 3, C): for each offset, `length` slices along `dim` from there on, and zeros beyond."""
    shape = [*block.shape[:4], 3, block.shape[4]]
    shape[dim] = length
    shifts = block.new_empty(shape)
    # At most two slices at each end lie beyond the block.
    if before := -min(offsets):
        shifts.narrow(dim, 0, min(before, length)).zero_()
        shifts.narrow(dim, max(0, length - before), min(before, length)).zero_()
    for shift, offset in zip(shifts.unbind(4), offsets, strict=True):
        target, source = _overlap(shift, block, dim, offset)
        target.copy_(source)
    return shifts


def _overlap(first: Tensor, second: Tensor, dim: int, offset: int) -> tuple[Tensor, Tensor]:
    """The parts in which slice i of the first along `dim` meets slice i + offset of the second."""
    start = max(0, -offset)
    length = min(first.shape[dim], second.shape[dim] - offset) - start
    if length <= 0:
        return first.narrow(dim, 0, 0), second.narrow(dim, 0, 0)
    return first.narrow(dim, start, length), second.narrow(dim, start + offset, length)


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
