"""Choosing a rank's device and its arithmetic."""

import os
import resource
import sys

import torch

from fractalbench.reference.runtime import machine
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.ranks import ACCELERATOR_REQUIRED
from fractalbench.reference.settings import Settings

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# What Linux calls a processor's instructions for each of them, on x86 and on arm64.
_NATIVE_FEATURES = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}
# The oldest NVIDIA driver for each major release of CUDA, from the toolkit's release notes.
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}


def _what_pytorch_needs() -> str:
    if torch.version.hip:
        return (
            f"This build is for ROCm {torch.version.hip}, and needs the amdgpu driver and access to /dev/kfd."
        )
    if torch.version.cuda:
        oldest = _OLDEST_DRIVER.get(torch.version.cuda.partition(".")[0])
        driver = f"NVIDIA's driver {oldest} or later" if oldest else "an NVIDIA driver that supports it"
        return (
            f"This build is for CUDA {torch.version.cuda}, and needs {driver}; nvidia-smi shows the node's."
        )
    if torch.version.xpu:
        return "This build is for Intel's GPUs, and needs their Level Zero driver."
    return (
        "This build is for CPUs only. Install one for the accelerator; "
        f"one for CUDA 13 needs NVIDIA's driver {_OLDEST_DRIVER['13']} or later."
    )


def _no_accelerator(expectation: str) -> RunError:
    return RunError(
        f"{expectation}, but PyTorch {torch.__version__} finds none. {_what_pytorch_needs()} "
        "Check that, and that the launcher and the container pass the devices on, or set device: cpu."
    )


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
        raise _no_accelerator(f"device {wanted} was asked for")
    if wanted == "auto" and os.environ.get(ACCELERATOR_REQUIRED) == "1":
        raise _no_accelerator("the system declares accelerators")
    return torch.device("cpu")


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted == "auto":
        return "fp32" if device.type == "cpu" else "bf16"
    if wanted == "tf32" and device.type == "cpu":
        raise RunError("precision tf32 needs a GPU, and none was found. Use precision fp32.")
    return wanted


def is_emulated(precision: str, device: torch.device) -> bool:
    """Whether the device lacks instructions for a 16-bit precision, which is then far slower than fp32."""
    if precision not in AUTOCAST:
        return False
    if device.type == "cuda":
        return precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False)
    features = machine.processor_features() if device.type == "cpu" else set()
    return bool(features) and features.isdisjoint(_NATIVE_FEATURES[precision])


def configure_kernels(settings: Settings, precision: str, device: torch.device) -> None:
    if torch.version.hip:
        # Without this, PyTorch on ROCm converts channels-last tensors for every convolution.
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    if device.type == "cuda":
        # cuDNN uses tf32 unless told not to, which would make a log's "fp32" untrue.
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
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
