"""How training ranks find each other, with no fixed port and no MPI.

Rank 0 listens on a port that the system picks, and leaves the address in the job's shared work folder.
"""

import json
import os
import socket
import sys
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import START_UP_FACTOR
from fractalbench.reference.runtime.work_folder import WorkFolder

_LOOPBACK = "127.0.0.1"


def timeout(stall_timeout: float) -> timedelta:
    """Longer than the watchdog waits, since only the watchdog can say which rank is at fault."""
    return timedelta(seconds=2 * START_UP_FACTOR * stall_timeout)


def _own_address() -> str:
    """On the interface that the site chose for gloo, if it chose one."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    for address in psutil.net_if_addrs().get(interface, ()):
        if address.family == socket.AF_INET:
            return address.address
    return socket.gethostname()


def _serve(work: WorkFolder, ranks: int, nodes: int, limit: timedelta) -> dist.Store:
    host = _LOOPBACK if nodes == 1 else _own_address()
    listener = socket.create_server((_LOOPBACK if nodes == 1 else "", 0), backlog=ranks)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        ranks,
        is_master=True,
        timeout=limit,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    atomic.write_json(work.address, {"host": host, "port": port})
    return store


def _find(work: WorkFolder, ranks: int, nodes: int, limit: timedelta) -> dist.Store:
    while True:
        try:
            # Listing the folder makes NFS forget that the file was missing.
            os.listdir(work.path)
            address = json.loads(work.address.read_bytes())
            # A killed job may have left an address at which nobody listens.
            socket.create_connection((address["host"], address["port"])).close()
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.05 if nodes == 1 else 1)
        else:
            return dist.TCPStore(address["host"], address["port"], ranks, timeout=limit)


def connect(work: WorkFolder, rank: Rank, nodes: int, device: torch.device, limit: timedelta) -> None:
    """Make the default process group, with the backend of the device."""
    if nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=(_find if rank.index else _serve)(work, rank.size, nodes, limit),
        rank=rank.index,
        world_size=rank.size,
        timeout=limit,
        device_id=None if device.type == "cpu" else device,
    )
    dist.barrier()
    if rank.index == 0:
        work.address.unlink(missing_ok=True)
