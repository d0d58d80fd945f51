"""What a run needs, from arithmetic alone. docs/performance.md compares it with measured peaks."""

import math
from dataclasses import dataclass

from fractalbench import rules
from fractalbench.reference.layout import Layout
from fractalbench.reference.manifest import DENSE_VOXEL_BYTES, index_bytes
from fractalbench.reference.runtime import cores
from fractalbench.reference.settings import Settings

_CPU_PROCESS = 400 << 20
_GPU_PROCESS = 4 << 30
_GPU_CONTEXT = 1 << 30


@dataclass(frozen=True)
class Memory:
    """Bytes for the rank with the largest block."""

    host: int
    accelerator: int


def parameters(settings: Settings) -> int:
    def block(inputs: int, width: int) -> int:
        return 27 * (inputs + width) * width + 4 * width

    widths = [settings.unet_base_width << level for level in range(settings.levels + 1)]
    encoder = sum(map(block, [3, *widths], widths))
    decoder = sum(16 * width * width + width + block(2 * width, width) for width in widths[:-1])
    return encoder + decoder + (widths[0] + 1) * settings.classes


def flops(settings: Settings) -> int:
    """Of the convolutions for one sample, forward and backward, with two for a multiply-add."""
    widths, voxels = (
        [settings.unet_base_width << level for level in range(settings.levels + 1)],
        settings.edge**3,
    )
    products = voxels * widths[0] * settings.classes
    for level, (inputs, width) in enumerate(zip([3, *widths], widths, strict=False)):
        # The decoder's block, and the transposed convolution before it.
        decoder = (27 * 3 + 2) * width * width if level < settings.levels else 0
        products += voxels // 8**level * (27 * (inputs + width) * width + decoder)
    # The backward pass is two more of each, but the image needs no gradient.
    return 2 * (3 * products - voxels * 27 * 3 * widths[0])


def dataset_bytes(settings: Settings) -> int:
    # Points that share a voxel are stored once, and these fractals fill far less than a plane.
    points = settings.n_fracts_per_vol * min(settings.points_per_instance, settings.edge**2 // 8)
    dense = DENSE_VOXEL_BYTES * settings.edge**3 if settings.input == "dense" else 0
    return settings.volumes * (points * (index_bytes(settings.edge) + 1) + dense)


def result_bytes(settings: Settings) -> int:
    """Five sets of weights, and one run's checkpoints: the last, the best and one being written."""
    return 4 * parameters(settings) * (rules.RUNS + 3 * 3)


def _activation_bytes_per_voxel(settings: Settings, item: int) -> float:
    """`item` is the size of one activation."""
    base = settings.unet_base_width
    # Each level has twice the channels and an eighth of the voxels of the one above.
    above_bottleneck = base * sum(4.0**-level for level in range(settings.levels))
    bottleneck = base * 4.0**-settings.levels
    pooled = above_bottleneck / 8 * (item + 8)
    # A block keeps four tensors of its width, and a level has two blocks and a concatenation.
    if settings.activation_checkpointing:
        kept = item * (4 * above_bottleneck + bottleneck + 4 * base)
    else:
        kept = item * (10 * above_bottleneck + 4 * bottleneck)
    in_flight = base * (item + 2 * 4) + 4 * 4 * settings.classes
    return kept + pooled + in_flight


def memory(settings: Settings, layout: Layout, accelerated: bool) -> Memory:
    half = settings.precision in ("bf16", "fp16") or (settings.precision == "auto" and accelerated)
    block = math.prod(map(len, layout.box(0, settings.edge, settings.bottleneck_edge)))
    voxels = block * settings.local_batch_size
    weights = 4 * parameters(settings)
    # Weights, gradients and Adam's two moments, and autocast's copy.
    training = weights * (4.5 if half else 4) + voxels * _activation_bytes_per_voxel(
        settings, 2 if half else 4
    )
    workers = cores.loader_workers(settings.dataloader_num_workers, 8, accelerated)
    batches = DENSE_VOXEL_BYTES * (2 * voxels + workers * block)
    if accelerated:
        return Memory(_GPU_PROCESS + 2 * weights + batches, int(_GPU_CONTEXT + training))
    return Memory(int(_CPU_PROCESS + training + batches), 0)
