"""Turns the plain U-Net into one rank's part of the computation, with one function for each technique.

Each replaces modules in place, and keeps the names and values of the model's tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fractalbench.reference.model.kernels import CHANNELS_LAST, MatmulHead, MatmulUpsample
from fractalbench.reference.model.unet import Block, UNet, Up
from fractalbench.reference.parallel.convolution import MeshConvolution
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.parallel.norm import MeshGroupNorm

Layer = TypeVar("Layer", bound=nn.Module)

# All blocks share one function, and each has up to two batch sizes in training and in validation.
_COMPILED_VARIANTS = 256


def parallelize(model: UNet, mesh: Mesh, *, checkpointing: bool, compiled: bool) -> None:
    """Checkpointing comes last, around the compiled blocks.

    A compiler that chose what to recompute could choose differently on shards of different sizes, which would
    then disagree on when to communicate.
    """
    model.to(device=mesh.device, memory_format=CHANNELS_LAST)  # type: ignore[call-overload]
    on_cpu = mesh.device.type == "cpu"
    if on_cpu:
        apply_cpu_kernels(model)
    apply_mesh_norms(model, mesh)
    # An unsharded accelerator keeps PyTorch's nn.Conv3d.
    if on_cpu or mesh.layout.is_sharded:
        apply_mesh_blocks(model, mesh)
    if compiled:
        apply_compile(model, as_cuda_graph=_fits_one_cuda_graph(mesh, checkpointing))
    if checkpointing:
        apply_activation_checkpointing(model)


def apply_cpu_kernels(model: UNet) -> None:
    """The convolutions whose windows do not overlap become matrix products."""
    model.set_submodule("head", MatmulHead(model.head))
    for up in model.decoder:
        assert isinstance(up, Up)
        up.set_submodule("upsample", MatmulUpsample(up.upsample))


def apply_mesh_norms(model: UNet, mesh: Mesh) -> None:
    """Statistics span all shards of a sample."""
    _replace(model, nn.GroupNorm, lambda norm: MeshGroupNorm(norm, mesh))


def apply_mesh_blocks(model: UNet, mesh: Mesh) -> None:
    """The 3x3x3 convolutions exchange halos, and take their kernels from model/kernels.py."""
    _replace(model, Block, lambda block: MeshBlock(block, mesh))


def apply_compile(model: UNet, *, as_cuda_graph: bool) -> None:
    """Block by block, so that gradients can be summed while the backward pass is still running."""
    torch.compiler.config.recompile_limit = _COMPILED_VARIANTS
    if as_cuda_graph:
        model.compile(fullgraph=True, dynamic=False, mode="reduce-overhead")
    else:
        for block in _blocks(model):
            block.compile(fullgraph=True, dynamic=False)


def apply_activation_checkpointing(model: UNet) -> None:
    _replace(model, Block, CheckpointedBlock)
    _replace(model, MeshBlock, CheckpointedBlock)


class MeshBlock(nn.Module):
    """A `Block` whose concatenation and first ReLU are left to the convolutions that follow them."""

    def __init__(self, plain: Block, mesh: Mesh) -> None:
        super().__init__()
        self.conv1 = MeshConvolution(plain.conv1, mesh)
        self.norm1 = plain.norm1
        self.conv2 = MeshConvolution(plain.conv2, mesh, relu_first=True)
        self.norm2 = plain.norm2

    def forward(self, x: Tensor, appended: Tensor | None = None) -> Tensor:
        x = self.norm1(self.conv1(x, appended))
        return F.relu(self.norm2(self.conv2(x)), inplace=True)


class CheckpointedBlock(nn.Module):
    """Keeps only a block's input, and runs the block again in the backward pass."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        # Adopting the block's layers, and not the block, leaves the names of their tensors as they were.
        for name, layer in block.named_children():
            self.add_module(name, layer)
        self._run = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        output: Tensor = self._run(*inputs)
        return output


def _fits_one_cuda_graph(mesh: Mesh, checkpointing: bool) -> bool:
    """With nothing to send the network can be one graph, and the host's speed no longer matters."""
    return mesh.device.type == "cuda" and mesh.layout.ranks == 1 and not checkpointing


def _blocks(model: UNet) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, Block | MeshBlock)]


def _replace(root: nn.Module, kind: type[Layer], replacement: Callable[[Layer], nn.Module]) -> None:
    for name, module in list(root.named_modules()):
        if isinstance(module, kind):
            root.set_submodule(name, replacement(module))
