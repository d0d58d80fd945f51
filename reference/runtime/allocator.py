"""Lets a CPU rank reuse the memory of its activations from step to step, as PyTorch does on a GPU."""

import ctypes
import os
import platform

# From glibc's malloc.h, with the largest values that it takes.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_NEVER_TRIM = 2**31 - 1
_LARGEST_HEAP_BLOCK = 32 << 20


def keep_freed_memory() -> None:
    """glibc would hand it back after every step, and the next would fault in each page again."""
    site_has_tuned = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not site_has_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
