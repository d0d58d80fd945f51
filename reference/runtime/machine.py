"""The node that this process is on, in the fields of MLPerf's system description."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil


def capacity(size: int) -> str:
    """As vendors write memory, where a GB is 2^30 bytes."""
    return f"{size / 2**30:.0f} GB" if size >= 10 << 30 else f"{size / 2**30:.1f} GB"


def measure_host() -> dict[str, str]:
    processors, system = "", platform.system()
    with suppress(OSError):
        processors = Path("/proc/cpuinfo").read_text(errors="replace")
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    model = re.search(r"(?m)^model name\s*: (.+)", processors)
    sockets = len(set(re.findall(r"(?m)^physical id\s*: (\d+)", processors))) or 1
    threads = psutil.cpu_count() or 1
    return {
        "host_processor_model_name": model[1] if model else platform.machine(),
        "host_processors_per_node": str(sockets),
        "host_processor_core_count": str((psutil.cpu_count(logical=False) or threads) // sockets),
        "host_processor_vcpu_count": str(threads // sockets),
        "host_memory_capacity": capacity(psutil.virtual_memory().total),
        "operating_system": f"{system}, kernel {platform.release()}",
    }
