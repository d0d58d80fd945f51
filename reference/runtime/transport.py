"""How the ranks' messages travel between nodes. A fall-back to TCP is silent, and costs most of the score."""

import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

_NCCL_REMEDY = (
    "If the nodes have InfiniBand, RoCE or Slingshot, NCCL did not find it: check libibverbs, "
    "/dev/infiniband and the locked-memory limit, or the libfabric plug-in. NCCL_DEBUG=INFO shows more."
)
_GLOO_REMEDY = "CPU ranks have no other transport. Name the fastest interface in GLOO_SOCKET_IFNAME."


@dataclass(frozen=True)
class Transport:
    text: str
    is_tcp: bool
    remedy: str = ""
    """If it is TCP."""


@contextmanager
def recording_nccl() -> Iterator[None]:
    """Enter before NCCL starts: it tells which transport it chose only in its own log."""
    if "NCCL_DEBUG_FILE" in os.environ:
        yield
        return
    wanted_level = os.environ.get("NCCL_DEBUG", "").upper()
    with tempfile.NamedTemporaryFile("r", prefix="nccl-", errors="replace") as log:
        os.environ["NCCL_DEBUG"] = "TRACE" if wanted_level == "TRACE" else "INFO"
        os.environ["NCCL_DEBUG_FILE"] = log.name
        try:
            yield
        finally:
            del os.environ["NCCL_DEBUG_FILE"]
            # The user still gets what NCCL would have printed.
            verbose = wanted_level in ("INFO", "TRACE")
            sys.stderr.writelines(line for line in log if verbose or " NCCL WARN " in line)


def from_nccl_log(log: str) -> Transport:
    """The network that NCCL or RCCL chose, and the paths of the connections that it has made so far."""
    networks = {f"NET/{name.strip()}" for name in re.findall(r"NCCL INFO Using network (.+)", log)}
    paths = set(re.findall(r" via (P2P|SHM|NET/[^/\n]+)", log))
    # The libfabric plug-in has a fall-back of its own.
    providers = set(re.findall(r"(?i)NET/OFI Selected provider is (\w+)", log))
    parts = ["nccl", *sorted(networks | paths), *(f"provider {name}" for name in sorted(providers))]
    is_tcp = "NET/Socket" in parts or bool(providers & {"tcp", "sockets"})
    return Transport(", ".join(parts), is_tcp, _NCCL_REMEDY if is_tcp else "")


def _read_nccl_log() -> str:
    pattern = os.environ.get("NCCL_DEBUG_FILE", "")
    name = pattern.replace("%h", socket.gethostname().partition(".")[0]).replace("%p", str(os.getpid()))
    # The user's own file may be a device, such as /dev/stderr, which must not be read.
    with suppress(OSError):
        if Path(name).is_file():
            return Path(name).read_text(errors="replace")
    return ""


def describe() -> Transport:
    """Of the default process group, once it has communicated. A single rank has none, and an empty text."""
    backend = str(dist.get_backend()) if dist.is_initialized() else ""
    if backend == "gloo":
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "the interface of the host name")
        return Transport(f"gloo, TCP on {interface}", is_tcp=True, remedy=_GLOO_REMEDY)
    if backend == "nccl":
        return from_nccl_log(_read_nccl_log())
    return Transport(backend, is_tcp=False)
