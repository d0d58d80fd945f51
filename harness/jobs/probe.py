"""The `probe` job of `harness doctor`: every rank measures itself, and rank 0 returns it all."""

import os
import time
from dataclasses import asdict

import torch

from fractalbench.harness.jobs import probe_network
from fractalbench.harness.jobs.probe_compute import measure_compute
from fractalbench.harness.jobs.probe_measurements import RankMeasurement
from fractalbench.harness.jobs.probe_nodes import Nodes
from fractalbench.harness.jobs.probe_storage import measure_storage
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.runtime import atomic, cores, machine, transport
from fractalbench.reference.runtime.device import measure_accelerator
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog
from fractalbench.reference.training import worker


def _device_id(device: torch.device) -> str | None:
    """Of the accelerator itself, since a rank that is shown only one always calls it number 0."""
    if device.type == "cpu":
        return None
    properties = torch.get_device_module(device).get_device_properties(device)
    return str(getattr(properties, "uuid", "")) or None


def _measure(job: Job, mesh: Mesh, progress: Progress) -> RankMeasurement:
    placements = mesh.all_gather_object(cores.Placement.here())
    placement = placements[mesh.rank]
    worker.set_threads(cores.share(placements, mesh.rank), mesh.device)
    hosts = [one.host for one in placements]
    if mesh.rank == 0:
        # From this the harness names the host of a rank that fails.
        atomic.write_json(job.work.hosts, hosts)
    nodes = Nodes(mesh, hosts)

    progress.advance("timing a convolution")
    compute = measure_compute(job.settings, nodes)
    links = probe_network.measure_links(nodes, progress)
    progress.advance("timing the network")
    local_link = probe_network.measure_local_link(nodes)
    exchange_overhead_s = probe_network.measure_exchange_overhead(nodes)
    all_reduce_bytes_per_s = probe_network.measure_all_reduce(mesh)
    used = transport.describe()
    storage = measure_storage(job.data, nodes, progress)

    barrier_entered = time.time()
    mesh.barrier()
    barrier_left = time.time()
    return RankMeasurement(
        rank=mesh.rank,
        host=placement.host,
        node=os.environ.get("SLURMD_NODENAME") or placement.host.partition(".")[0],
        affinity=hex(placement.affinity),
        device=str(mesh.device),
        device_id=_device_id(mesh.device),
        machine=machine.measure_host() | measure_accelerator(mesh.device),
        barrier_entered=barrier_entered,
        barrier_left=barrier_left,
        compute=compute,
        transport=used.text,
        is_tcp=used.is_tcp,
        all_reduce_bytes_per_s=all_reduce_bytes_per_s,
        links=links,
        local_link=local_link,
        exchange_overhead_s=exchange_overhead_s,
        storage=storage,
    )


def probe(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome:
    with worker.open_mesh(job, rank, watchdog, progress, every_transport=True) as mesh:
        measured = asdict(_measure(job, mesh, progress))
        return Outcome("success", "measured", {"ranks": mesh.gather_object(measured)})
