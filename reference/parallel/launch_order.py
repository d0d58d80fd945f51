"""Keeps the two NCCL communicators of a step, the shards' and the gradients', from deadlocking each other.

Two operations in flight can start in one order on one GPU and in the other order on the next, and then each
waits for the other. Since 2.26 NCCL can start them in the order in which the host issued them, which is the
same on all ranks. See "Using multiple NCCL communicators concurrently" in NCCL's user guide.
"""

import os

import torch

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_FIRST_VERSION = (2, 26)


def request() -> None:
    """Comes before the first communicator is made, since NCCL reads its variables only once."""
    os.environ.setdefault(_VARIABLE, "1")


def allows_overlap(device: torch.device) -> bool:
    """Whether gradients may travel while the shards are still exchanging halos and sums."""
    if device.type == "cuda":
        return os.environ.get(_VARIABLE) == "1" and torch.cuda.nccl.version()[:2] >= _FIRST_VERSION
    # gloo gives each group threads of its own. Other accelerators' libraries promise no order.
    return device.type == "cpu"
