"""Choosing a rank's device and its arithmetic."""

import os
import resource
import sys

import torch

from fractalbench.reference.runtime import machine
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.settings import Settings

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def bind_device(wanted: str, local_rank: int) -> torch.device:
    """Makes the device current. Asking for the CPU touches no accelerator's runtime."""
    for kind in ("cuda", "xpu"):
        module = torch.get_device_module(kind)
        if wanted in ("auto", kind) and module.is_available():
            visible = module.device_count()
            # A launcher that binds GPUs shows each rank only its own, which is then number 0.
            index = 0 if visible == 1 else local_rank
            if index >= visible:
                raise RunError(
                    f"local rank {local_rank} has no {kind} device: {visible} are visible. "
                    "Lower ranks_per_node."
                )
            module.set_device(index)
            return torch.device(kind, index)
    if wanted not in ("auto", "cpu"):
        raise RunError(
            f"device {wanted} was asked for, but PyTorch {torch.__version__} finds none. "
            "Check the driver and the PyTorch build, or set device: cpu."
        )
    return torch.device("cpu")


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted == "auto":
        return "fp32" if device.type == "cpu" else "bf16"
    if wanted == "tf32" and device.type == "cpu":
        raise RunError("precision tf32 needs a GPU, and none was found. Use precision fp32.")
    return wanted


def configure_kernels(settings: Settings, precision: str, device: torch.device) -> None:
    if device.type == "cuda":
        # cuDNN uses tf32 unless told not to, which would make a log's "fp32" untrue.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.benchmark = not settings.more_determinism
    elif device.type == "xpu":
        torch.backends.mkldnn.allow_tf32 = precision == "tf32"  # type: ignore[assignment]
    if settings.more_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # Only a warning where PyTorch has no deterministic kernel, as for max-pooling's backward pass.
        torch.use_deterministic_algorithms(True, warn_only=True)


def forget_peak_memory(device: torch.device) -> None:
    """The search for the fastest kernels, during warm-up, tries some that need far more than training."""
    if device.type != "cpu":
        torch.get_device_module(device).reset_peak_memory_stats()


def peak_memory(device: torch.device) -> dict[str, int]:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    tensors = 0 if device.type == "cpu" else torch.get_device_module(device).max_memory_allocated()
    return {"host_bytes": resident, "accelerator_bytes": tensors}


def measure_accelerator(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {}
    properties = torch.get_device_module(device).get_device_properties(device)
    return {
        "accelerator_model_name": properties.name,
        "accelerator_memory_capacity": machine.capacity(properties.total_memory),
    }
