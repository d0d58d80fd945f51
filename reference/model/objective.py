"""The loss and the metric. Both start from sums over voxels, which shards can add up."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fractalbench.reference.manifest import Manifest

SMOOTHING = 1e-6


def class_weights(manifest: Manifest) -> list[float]:
    counts = [manifest.volumes[number].label_counts for number in manifest.training]
    total = sum(map(sum, counts))
    background = sum(count[0] for count in counts)
    return [total / background] + [total / (total - background)] * manifest.settings.n_categories


def _is_class(labels: Tensor, classes: int) -> Tensor:
    """(N, ...) labels to (N, classes, voxels) booleans."""
    return labels.flatten(1)[:, None] == torch.arange(classes, device=labels.device).to(labels.dtype)[:, None]


def soft_sums(logits: Tensor, masks: Tensor) -> Tensor:
    """(3, N, classes): over a class's own voxels -log p and p, and over all voxels p. At least fp32."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    log_p = logits.flatten(2).contiguous().log_softmax(1, dtype=wide)
    p = log_p.exp()
    is_true = _is_class(masks, logits.shape[1])
    return torch.stack([-log_p.where(is_true, 0).sum(2), p.where(is_true, 0).sum(2), p.sum(2)])


def loss_terms(sums: Tensor, label_counts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """From whole samples' `soft_sums`: their weighted cross-entropy and their soft Dice, each summed."""
    cross_entropy, overlap, predicted = sums
    dice = (2 * overlap + SMOOTHING) / (predicted + label_counts + SMOOTHING)
    return (cross_entropy * weights).sum(), dice[:, 1:].mean(1).sum()


def hard_counts(logits: Tensor, masks: Tensor) -> Tensor:
    """(N, 2, classes) integers: the voxels rightly predicted as each class, and all predicted as it."""
    classes = logits.shape[1]
    is_predicted = _is_class(logits.argmax(1).to(masks.dtype), classes)
    return torch.stack([(is_predicted & _is_class(masks, classes)).sum(2), is_predicted.sum(2)], dim=1)


def hard_dice(counts: Sequence[Sequence[Sequence[int]]], label_counts: Sequence[Sequence[int]]) -> float:
    """The metric, from whole samples' `hard_counts`. Summed exactly, so no batching can move it."""
    scores = [
        (2 * overlap[label] + SMOOTHING) / (predicted[label] + true[label] + SMOOTHING)
        for (overlap, predicted), true in zip(counts, label_counts, strict=True)
        for label in range(1, len(true))
    ]
    return math.fsum(scores) / len(scores)
