"""The node that this process is on, in the fields of MLPerf's system description."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

CPUINFO = Path("/proc/cpuinfo")
CPUS = Path("/sys/devices/system/cpu")


def capacity(size: int) -> str:
    """As vendors write memory, where a GB is 2^30 bytes."""
    return f"{size / 2**30:.0f} GB" if size >= 10 << 30 else f"{size / 2**30:.1f} GB"


def _processor_model() -> str:
    """On arm64 and POWER, /proc/cpuinfo has no model name. lscpu knows the names of their part numbers."""
    with suppress(OSError):
        if found := re.search(r"(?m)^model name\s*: (.+)", CPUINFO.read_text(errors="replace")):
            return found[1]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.check_output(["lscpu"], env=os.environ | {"LC_ALL": "C"}, text=True, timeout=10)
        # It prints a dash for a part that it does not know.
        if found := re.search(r"(?m)^\s*Model name: *(\w.*)", listing):
            return found[1]
    return platform.machine()


def processor_features() -> set[str]:
    """Linux's names for the extensions of the instruction set. Empty where they are not known."""
    with suppress(OSError), open(CPUINFO, errors="replace") as file:
        for line in file:
            name, _, value = line.partition(":")
            if name.strip() in ("flags", "Features"):
                return set(value.split())
    return set()


def _sockets() -> int:
    with suppress(OSError):
        return len({path.read_text() for path in CPUS.glob("cpu[0-9]*/topology/physical_package_id")}) or 1
    return 1


def _operating_system() -> str:
    name = platform.system()
    with suppress(OSError):
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    return f"{name}, kernel {platform.release()}"


def measure_host() -> dict[str, str]:
    sockets = _sockets()
    threads = psutil.cpu_count() or 1
    cores = psutil.cpu_count(logical=False) or threads
    return {
        "host_processor_model_name": _processor_model(),
        "host_processors_per_node": str(sockets),
        "host_processor_core_count": str(cores // sockets),
        "host_processor_vcpu_count": str(threads // sockets),
        "host_memory_capacity": capacity(psutil.virtual_memory().total),
        "operating_system": _operating_system(),
    }
