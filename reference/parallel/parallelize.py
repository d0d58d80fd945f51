"""Turns the plain U-Net into one rank's part of the computation."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fractalbench.reference.model.kernels import CHANNELS_LAST, MatmulHead, MatmulUpsample
from fractalbench.reference.model.unet import Block, UNet, Up
from fractalbench.reference.parallel.convolution import MeshConvolution
from fractalbench.reference.parallel.gradients import GradientSum
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.parallel.norm import MeshGroupNorm

# All blocks share one function, and each has up to two batch sizes in training and in validation.
_COMPILED_VARIANTS = 256


def parallelize(model: UNet, mesh: Mesh, *, checkpointing: bool, compiled: bool) -> GradientSum:
    """Changes the model in place, keeping the names and values of its tensors."""
    model.to(device=mesh.device, memory_format=CHANNELS_LAST)  # type: ignore[call-overload]
    on_cpu = mesh.device.type == "cpu"
    if on_cpu:
        model.head.__class__ = MatmulHead
        for up in model.modules():
            if isinstance(up, Up):
                up.upsample.__class__ = MatmulUpsample
    if compiled:
        torch.compiler.config.recompile_limit = _COMPILED_VARIANTS

    if compiled and mesh.device.type == "cuda" and mesh.layout.ranks == 1 and not checkpointing:
        # With nothing to send, the network is one CUDA graph, and the host's speed no longer matters.
        whole = torch.compile(model.forward, fullgraph=True, dynamic=False, mode="reduce-overhead")
        model.forward, compiled = whole, False  # type: ignore[method-assign]

    for block in [module for module in model.modules() if isinstance(module, Block)]:
        for name, layer in block.named_children():
            if isinstance(layer, nn.GroupNorm):
                setattr(block, name, MeshGroupNorm(layer, mesh))
            elif isinstance(layer, nn.Conv3d) and (on_cpu or mesh.layout.shards_per_sample > 1):
                setattr(block, name, MeshConvolution(layer, mesh))
        # Block by block, so that gradients are summed during the backward pass. Checkpointing goes outside:
        # a compiler that chose what to recompute could choose differently on shards of different sizes.
        forward = torch.compile(block.forward, fullgraph=True, dynamic=False) if compiled else block.forward
        if checkpointing:
            forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
        block.forward = forward  # type: ignore[method-assign]
    return GradientSum(model, mesh)
