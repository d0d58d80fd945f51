"""How training ranks find each other, with no fixed port and no MPI.

Rank 0 listens on a port that the system picks, and leaves its addresses in the job's shared work folder. The
other ranks take the first of them that answers.
"""

import json
import os
import resource
import socket
import sys
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from fractalbench.reference.runtime import addresses, atomic
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.waiting import wait_for
from fractalbench.reference.runtime.watchdog import START_UP_FACTOR
from fractalbench.reference.runtime.work_folder import WorkFolder

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 5.0
_LONGEST_PAUSE_S = 5.0
# For libraries, devices and the data set's files.
_SPARE_DESCRIPTORS = 256
# Keys in the store: how many ranks have connected, and the address at which the last rank reached rank 0.
_ARRIVED = "rendezvous/arrived"
_REACHED = "rendezvous/reached"


def timeout(stall_timeout: float) -> timedelta:
    """Longer than the watchdog waits, since only the watchdog can say which rank is at fault."""
    return timedelta(seconds=2 * START_UP_FACTOR * stall_timeout)


def allow_connections(connections: int) -> None:
    """Raises the soft limit on open files, which is commonly 1,024, as far as the hard one allows."""
    needed = connections + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise RunError(
            f"this rank needs {needed} open files for its connections, and the hard limit is {hard}. "
            "Have it raised on the compute nodes (ulimit -Hn)."
        )
    # Further process groups make connections of their own, so take all that there is.
    wanted = 4 * needed if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError):  # macOS has a lower limit than it states.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _listen(ranks: int, nodes: int) -> socket.socket:
    if nodes == 1:
        return socket.create_server((_LOOPBACK, 0), backlog=ranks)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=ranks)
    return socket.create_server(("", 0), backlog=ranks)


def _serve(work: WorkFolder, ranks: int, nodes: int, limit: timedelta, progress: Progress) -> dist.TCPStore:
    hosts = [_LOOPBACK] if nodes == 1 else addresses.candidates() or [_LOOPBACK]
    listener = _listen(ranks, nodes)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK,
        port,
        ranks,
        is_master=True,
        timeout=limit,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    atomic.write_json(work.address, {"hosts": hosts, "port": port})

    def missing() -> int:
        return ranks - 1 - store.add(_ARRIVED, 0)

    def remind() -> None:
        progress.note(
            f"waiting for {missing()} of {ranks} ranks to read {work.address} and connect to port {port} "
            f"of {' or '.join(hosts)}"
        )

    wait_for(lambda: missing() <= 0, remind)
    work.address.unlink(missing_ok=True)
    return store


def _answering_address(work: WorkFolder) -> tuple[str, int] | None:
    try:
        # Listing the folder makes NFS forget that the file was missing.
        os.listdir(work.path)
        posted = json.loads(work.address.read_bytes())
    except FileNotFoundError:
        return None
    # Some of rank 0's networks may not reach this host, and a killed job may have left the file.
    for host in posted.get("hosts", ()):
        with suppress(OSError), socket.create_connection((host, posted["port"]), _CONNECT_TIMEOUT_S):
            return host, posted["port"]
    return None


def _find(work: WorkFolder, rank: Rank, limit: timedelta) -> dist.TCPStore:
    # One rank speaks for all. The last is the most likely to be on another node than rank 0.
    is_last = rank.index == rank.size - 1

    def remind() -> None:
        if work.address.exists():
            awaited = (
                f"an answer from an address in {work.address}. Check GLOO_SOCKET_IFNAME and the firewall"
            )
        else:
            awaited = f"rank 0 to write {work.address}, in a folder that every node must see"
        print(f"rank {rank.index} is waiting for {awaited}", file=sys.stderr, flush=True)

    host, port = wait_for(lambda: _answering_address(work), remind if is_last else None, _LONGEST_PAUSE_S)
    store = dist.TCPStore(host, port, rank.size, timeout=limit)
    if is_last:
        store.set(_REACHED, host)
    store.add(_ARRIVED, 1)
    return store


def _choose_gloo_interface(store: dist.TCPStore, nodes: int) -> None:
    """Unless told an interface, gloo listens on the address of the host's name, whatever that is."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if nodes == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    elif not addresses.host_name_is_reachable():
        interface = addresses.interface_towards(store.get(_REACHED).decode(), store.port)
        if interface:
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def connect(
    work: WorkFolder, rank: Rank, nodes: int, device: torch.device, limit: timedelta, progress: Progress
) -> None:
    """Make the default process group, with the backend of the device."""
    backend = dist.get_default_backend_for_device(device)
    # Every rank connects to rank 0's store, and gloo also connects each rank to every other.
    to_store = rank.size if rank.index == 0 else 1
    allow_connections(to_store + (rank.size if backend == "gloo" else 0))
    store = _serve(work, rank.size, nodes, limit, progress) if rank.index == 0 else _find(work, rank, limit)
    if backend == "gloo":
        _choose_gloo_interface(store, nodes)
    progress.advance(f"connecting {rank.size} ranks by {backend}")
    dist.init_process_group(
        backend,
        store=store,
        rank=rank.index,
        world_size=rank.size,
        timeout=limit,
        device_id=None if device.type == "cpu" else device,
    )
    dist.barrier()
