"""From a system file to the doctor's report: run the probe on every rank, then judge what it measured."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fractalbench.harness.config.system import System
from fractalbench.harness.doctor import checks, speeds
from fractalbench.harness.doctor.health import Floors, HealthCheck, nodes_of, who
from fractalbench.harness.doctor.machine import MeasuredMachine
from fractalbench.harness.jobs.probe_measurements import RankMeasurement
from fractalbench.harness.launch.meter import Power
from fractalbench.harness.runs import on_system
from fractalbench.harness.runs.runner import Runner
from fractalbench.harness.runs.work import Work
from fractalbench.reference.runtime.errors import RunError


@dataclass(frozen=True)
class HealthReport:
    system: str
    checks: tuple[HealthCheck, ...]
    machine: MeasuredMachine | None
    """None if the ranks could not measure it."""

    @classmethod
    def of(cls, system: System, ranks: Sequence[RankMeasurement], floors: Floors) -> Self:
        machine = MeasuredMachine.of(ranks)
        found = (
            *checks.placement(system, machine),
            *checks.devices(machine),
            *checks.declared_hardware(system, machine),
            *checks.cores(machine),
            *checks.clocks(system, machine),
            *speeds.compute(machine, floors),
            *checks.stability(machine),
            *speeds.transport(system, machine),
            *speeds.links(machine, floors),
            *speeds.storage(machine, floors),
            *checks.disk_space(system, machine),
        )
        return cls(system.folder_name, found, machine)

    @property
    def passed(self) -> bool:
        return not any(check.remedy for check in self.checks)

    @property
    def bad_nodes(self) -> list[str]:
        return sorted({node for check in self.checks for node in check.bad_nodes})


def _meter(power: Power, ranks: Sequence[RankMeasurement]) -> Iterator[HealthCheck]:
    """Each node's first rank has left its readings, or why it got none."""
    faults = {rank.rank: power.folder / f"node_{rank.rank}.fault" for rank in ranks}
    if failed := [rank for rank in ranks if faults[rank.rank].exists()]:
        reason = faults[failed[0].rank].read_text(errors="replace").strip()
        remedy = "Correct power.command, or remove it."
        bad_nodes = nodes_of(failed) if len(nodes_of(failed)) < len(nodes_of(ranks)) else ()
        yield HealthCheck("meter", f"no reading for {who(failed)}: {reason}", remedy, bad_nodes)
    else:
        yield HealthCheck("meter", "power.command answers on every node")


def _probe(system: System, floors: Floors, runner: Runner) -> HealthReport | None:
    # The probe has no layout, and takes the whole machine also where instances would divide it.
    work = replace(Work.of(system).with_settings(dc_num_shards=(1, 1, 1), local_batch_size=1), global_batch=1)
    power = Power(system.power_command, runner.folder / "power") if system.power_command else None
    outcome = runner.run(runner.task("doctor", "probe", work, power=power))
    if outcome.status == "stopped":
        return None
    ranks = [RankMeasurement.from_json(rank) for rank in outcome.measured["ranks"]]
    report = HealthReport.of(system, ranks, floors)
    return replace(report, checks=(*report.checks, *_meter(power, ranks))) if power else report


def examine(system: System, floors: Floors, system_file: Path, relay: str | None) -> HealthReport | None:
    """None if it was stopped. `relay` is given inside a batch job."""
    try:
        with on_system.running_on("doctor", system, system_file, relay) as runner:
            return _probe(system, floors, runner)
    except RunError as error:
        failure = HealthCheck("ranks", str(error), "Mend that, and ask the doctor again.")
        return HealthReport(system.folder_name, (failure,), None)
