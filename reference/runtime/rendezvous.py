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

from fractalbench.reference.job import Job
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import START_UP_FACTOR

_LOOPBACK = "127.0.0.1"


def timeout(job: Job) -> timedelta:
    """Longer than the watchdog waits, since only the watchdog can say which rank is at fault."""
    return timedelta(seconds=2 * START_UP_FACTOR * job.stall_timeout)


def _own_address() -> str:
    """On the interface that the site chose for gloo, if it chose one."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    for address in psutil.net_if_addrs().get(interface, ()):
        if address.family == socket.AF_INET:
            return address.address
    return socket.gethostname()


def _serve(job: Job) -> dist.Store:
    host = _LOOPBACK if job.nodes == 1 else _own_address()
    listener = socket.create_server((_LOOPBACK if job.nodes == 1 else "", 0), backlog=job.ranks)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        job.ranks,
        is_master=True,
        timeout=timeout(job),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    atomic.write_json(job.work.address, {"host": host, "port": port})
    return store


def _find(job: Job) -> dist.Store:
    while True:
        try:
            # Listing the folder makes NFS forget that the file was missing.
            os.listdir(job.work_dir)
            address = json.loads(job.work.address.read_bytes())
            # A killed job may have left an address at which nobody listens.
            socket.create_connection((address["host"], address["port"])).close()
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.05 if job.nodes == 1 else 1)
        else:
            return dist.TCPStore(address["host"], address["port"], job.ranks, timeout=timeout(job))


def connect(job: Job, rank: Rank, device: torch.device) -> None:
    """Make the default process group, with the backend of the device."""
    if job.nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=_find(job) if rank.index else _serve(job),
        rank=rank.index,
        world_size=rank.size,
        timeout=timeout(job),
        device_id=None if device.type == "cpu" else device,
    )
    dist.barrier()
    if rank.index == 0:
        job.work.address.unlink(missing_ok=True)
