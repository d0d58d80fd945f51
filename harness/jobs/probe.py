"""The `probe` job of `harness doctor`: every rank measures itself, and rank 0 returns it all."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.layout import Layout
from fractalbench.reference.model.unet import UNet
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.parallel.parallelize import parallelize
from fractalbench.reference.runtime import cores, machine
from fractalbench.reference.runtime import device as devices
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog
from fractalbench.reference.training import storage, worker

_WINDOW_S, _WINDOWS, _REPEATS = 1.5, 3, 10
_MESSAGE_BYTES, _MESSAGES = 16 << 20, 5
_FILE_BYTES = 128 << 20
# More would measure the file server's limit, and take longer than a minute.
_READING_HOSTS = 16


def _identifier(mesh: Mesh) -> str | None:
    """Of the accelerator itself, since a rank that is shown only one always calls it number 0."""

    if mesh.device.type == "cpu":
        return None
    return (
        str(getattr(torch.get_device_module(mesh.device).get_device_properties(mesh.device), "uuid", ""))
        or None
    )


def _convolution(job: Job, mesh: Mesh) -> dict[str, Any]:
    """A block of the U-Net, through the kernels that training uses, on random data."""

    device = mesh.device
    precision = devices.choose_precision(job.settings.precision, device)
    devices.configure_kernels(job.settings, precision, device)
    edge, width = (32, 16) if device.type == "cpu" else (96, 64)
    torch.manual_seed(0)
    model = UNet(2, 1, width, 8)
    alone = Mesh(Layout(1, (1, 1, 1)), 0, device, mesh.watchdog)
    parallelize(model, alone, checkpointing=False, compiled=False)
    block, half = model.encoder[0], devices.AUTOCAST.get(precision)
    x = torch.randn(1, edge, edge, edge, 3, device=device).movedim(-1, 1).requires_grad_()

    def step() -> list[torch.Tensor]:
        with torch.autocast(device.type, half, enabled=half is not None):
            y = block(x)
        results = [y.detach(), *torch.autograd.grad(y, [x, *block.parameters()], y.detach())]
        alone.barrier()
        return results

    # A GPU may add in any order; a CPU gives the same bits.
    first, allowed = step(), 0.0 if device.type == "cpu" else 0.02
    unstable = sum(
        not all((a - b).abs().max() <= allowed * b.abs().max() for a, b in zip(step(), first, strict=True))
        for _ in range(_REPEATS)
    )
    seconds = []
    for _ in range(_WINDOWS):
        mesh.barrier()
        began, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < _WINDOW_S:
            step()
            steps += 1
        seconds.append(elapsed / steps)
    return {"step_s": min(seconds), "unstable": unstable, "repeats": _REPEATS, "precision": precision}


def _network(mesh: Mesh) -> dict[str, Any]:

    ranks = mesh.layout.ranks
    if ranks == 1:
        return {}
    chain = Mesh(Layout(1, (ranks, 1, 1)), mesh.rank, mesh.device, mesh.watchdog)
    message = torch.zeros(_MESSAGE_BYTES // 4, device=mesh.device)
    faces = {peer: message for peer in (mesh.rank - 1, mesh.rank + 1) if 0 <= peer < ranks}

    def rate(send: Callable[[], object]) -> float:
        send()
        mesh.barrier()
        began = time.perf_counter()
        for _ in range(_MESSAGES):
            send()
        mesh.barrier()
        return _MESSAGES * _MESSAGE_BYTES / (time.perf_counter() - began)

    return {
        "all_reduce_rate": rate(lambda: mesh.sum(message)),
        "halo_rate": rate(lambda: chain.exchange_halos(faces)),
    }


def _transport(mesh: Mesh, nccl_log: Path) -> str:

    backend = str(dist.get_backend()) if mesh.layout.ranks > 1 else ""
    if backend == "gloo":
        return f"gloo, TCP on {os.environ.get('GLOO_SOCKET_IFNAME', 'the interface of the host name')}"
    with suppress(OSError):
        paths = set(re.findall(r" via (P2P|SHM|NET/[^/\s]+)", nccl_log.read_text(errors="replace")))
        return ", ".join([backend, *sorted(paths)])
    return backend


def _storage(folder: Path, measure_rate: bool) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    found: dict[str, Any] = {
        "file_system": storage.file_system(folder),
        "free": shutil.disk_usage(folder).free,
    }
    if measure_rate and found["free"] > 2 * _FILE_BYTES:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".doctor-", buffering=0) as file:
            file.write(os.urandom(1 << 20) * (_FILE_BYTES >> 20))
            found["evicted"] = storage.evict([Path(file.name)])
            file.seek(0)
            began = time.perf_counter()
            while file.read(1 << 22):
                pass
            found["read_rate"] = _FILE_BYTES / (time.perf_counter() - began)
    return found


def probe(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome:

    with tempfile.NamedTemporaryFile(prefix="nccl-") as nccl_log:
        # NCCL tells which transport it chose only in its own log.
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=nccl_log.name)
        with worker.open_mesh(job, rank, watchdog) as mesh:
            placements = mesh.all_gather_object(cores.Placement.here())
            placement, hosts = placements[rank.index], [placement.host for placement in placements]
            worker.set_threads(cores.share(placements, rank.index), mesh.device)
            found = {"host": placement.host, "affinity": hex(placement.affinity), "device": str(mesh.device)}
            mine: dict[str, Any] = found | {"device_id": _identifier(mesh)}
            mine["machine"] = machine.measure_host() | devices.measure_accelerator(mesh.device)
            progress.advance("timing a convolution")
            mine |= _convolution(job, mesh)
            progress.advance("timing the network")
            mine |= _network(mesh) | {"transport": _transport(mesh, Path(nccl_log.name))}
            progress.advance("timing the storage")
            if hosts.index(placement.host) == rank.index:
                reads = placement.host in list(dict.fromkeys(hosts))[:_READING_HOSTS]
                mine |= _storage(job.dataset.parent, reads)
            return Outcome("success", "measured", {"ranks": mesh.all_gather_object(mine)})
