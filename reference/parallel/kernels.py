"""The choice of PyTorch's convolution kernels, for channels-last tensors.

On a CPU, PyTorch sends a batch of one with few channels to its slow fallback, several times slower than
oneDNN. These functions call oneDNN at every size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHANNELS_LAST = torch.channels_last_3d
_ONES, _ZEROS = [1, 1, 1], [0, 0, 0]


def _suits_onednn(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def convolve(x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    if _suits_onednn(x):
        y = torch.mkldnn_convolution(x, weight, None, padding, _ONES, _ONES, 1)
    else:
        y = F.conv3d(x, weight, padding=padding)
    return y.contiguous(memory_format=CHANNELS_LAST)


def weight_gradient(x: Tensor, y_gradient: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    """Of `y = convolve(x, weight, padding)`."""
    if _suits_onednn(x) and len(x) == 1:
        # There is no direct call for this half, but oneDNN's own tensor type always goes to oneDNN.
        x, y_gradient, weight = x.to_mkldnn(), y_gradient.to_mkldnn(), weight.contiguous()
    gradient: Tensor = torch.ops.aten.convolution_backward(
        y_gradient, x, weight, None, _ONES, padding, _ONES, False, _ZEROS, 1, [False, True, False]
    )[1]
    return gradient


class MatmulUpsample(nn.ConvTranspose3d):
    """Kernel 2 at stride 2 overlaps nowhere, so it is one matrix product over the channels."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        n, _, d, h, w = x.shape
        assert self.bias is not None
        weight = self.weight.permute(2, 3, 4, 1, 0).flatten(0, 3)
        cubes = F.linear(x.movedim(1, -1), weight, self.bias.repeat(8)).view(n, d, h, w, 2, 2, 2, -1)
        return cubes.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(n, 2 * d, 2 * h, 2 * w, -1).movedim(-1, 1)


class MatmulHead(nn.Conv3d):
    """Kernel 1 is one matrix product over the channels."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)
