"""Failures that are expected, and so end in one message and an exit status instead of a traceback."""


class BenchmarkError(Exception):
    status = 3


class InputError(BenchmarkError):
    """Bad input or usage."""

    status = 2


class RunError(BenchmarkError):
    """The run or the machine failed."""


class PeerError(RunError):
    """This rank stops because another one failed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Without importing torch, which not every job loads."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # PyTorch has a class for an accelerator's memory only. On the CPU there is nothing but the message.
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)


def describe(error: BaseException) -> str:
    if isinstance(error, BenchmarkError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. Check the path, its permissions and the free space."
    return f"{type(error).__name__}: {error}"
