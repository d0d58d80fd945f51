"""Which of PyTorch's kernels compute a convolution and its gradients. Tensors are channels last.

An accelerator gets those of nn.Conv3d. On a CPU, PyTorch sends a batch of one with few channels to a fallback
that is several times slower than oneDNN, and oneDNN's weight gradient is slower than matrix products.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fractalbench.reference.model.products import weight_gradient_by_products

CHANNELS_LAST = torch.channels_last_3d
_ONES = [1, 1, 1]
_ZEROS = [0, 0, 0]
# With fewer input channels, as an image has, the weight gradient's matrix products are too narrow to be fast.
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
        grad_weight = weight_gradient_by_products(x, grad_output, padding)
    else:
        grad_weight = torch.ops.aten.convolution_backward(
            grad_output, x, weight, None, _ONES, padding, _ONES, False, _ZEROS, 1, [False, True, False]
        )[1]
    return grad_weight.contiguous(memory_format=CHANNELS_LAST)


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
