"""What would waste an allocation or lower a score, and can be told before the wait in the queue."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fractalbench.harness.launch import container as containers
from fractalbench.harness.launch import meter, slurm
from fractalbench.harness.launch.launchers import Template
from fractalbench.harness.launch.settings import LauncherSettings, has_option
from fractalbench.harness.launch.shim import rank_environment
from fractalbench.harness.launch.site import Site

_CONTAINER_START_S = 60


def _lacks_time_limit(settings: LauncherSettings) -> bool:
    batch = settings.batch
    given = batch.time_limit or has_option(batch.options, "-t", "--time") or "SBATCH_TIMELIMIT" in os.environ
    return settings.kind == "slurm" and not given and not slurm.is_in_allocation()


def _is_bare_flux(settings: LauncherSettings) -> bool:
    if settings.kind != "custom" or not Template(template=settings.command).is_flux:
        return False
    has_resources = has_option(settings.command, "-x", "--exclusive", "-c", "--cores-per-task")
    return not has_resources or not any("exit-timeout" in word for word in settings.command)


def _lacks_libcxi(site: Site, description: Mapping[str, Any]) -> bool:
    if site.container is None:
        return False
    declared = "slingshot" in str(description.get("host_networking", "")).lower()
    given = [*(bind.source for bind in site.container.binds), *site.container.options]
    given += [os.environ.get(name, "") for name in ("APPTAINER_BIND", "APPTAINER_CONTAINLIBS")]
    return (declared or any(containers.DEVICES.glob("cxi[0-9]*"))) and not any("cxi" in one for one in given)


def site_warnings(site: Site, nodes: int, description: Mapping[str, Any]) -> Iterator[str]:
    """`description` is the `system` section."""
    if _lacks_time_limit(site.launcher):
        yield (
            "launcher.time_limit is not set, so the job gets the partition's default, which may be minutes. "
            "`harness trial` gives the time of an epoch"
        )
    if _is_bare_flux(site.launcher):
        yield (
            "without --exclusive and -o exit-timeout=none, `flux run` gives a rank one core and no GPU, and "
            "kills a job 30 s after its first rank exits. launcher.kind: flux sets both"
        )
    if nodes > 1 and _lacks_libcxi(site, description):
        yield (
            "no bind names libcxi, without which ranks in a container use TCP on Slingshot. Add it to "
            "container.binds, with libfabric and the plug-in for NCCL or RCCL"
        )


def meter_fault(site: Site, command: Sequence[str]) -> str | None:
    """Tries the power meter once on this machine, in the ranks' container if they have one."""
    inside = containers.is_inside()
    starts_container = site.container is not None and not inside
    if starts_container:
        # Only what exists can be bound, and nothing is to be made yet.
        command = replace(site, folders=tuple(filter(os.path.exists, site.folders))).contained(command)
    environment = rank_environment(os.environ, site.environment(), inside)
    try:
        meter.read_watts(command, environment, _CONTAINER_START_S if starts_container else None)
    except ValueError as error:
        return f"the power meter failed: {error}. Correct power.command."
    return None
