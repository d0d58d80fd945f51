"""How a child process ends."""

import ctypes
import signal
import sys
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def follow_parent(number: signal.Signals) -> Callable[[], object] | None:
    """For `preexec_fn`: Linux then sends the child this signal when its parent dies."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(number))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    hint = ", which is often the kernel's answer to a lack of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
