"""The doctor as a Slurm batch job. Its output has the text, and its report is always saved as well."""

from dataclasses import replace
from pathlib import Path

from fractalbench.harness.config.system import System
from fractalbench.harness.doctor.health import Floors
from fractalbench.harness.launch.batch import BatchJob
from fractalbench.harness.runs import on_system


def _floor_flags(floors: Floors) -> list[str]:
    given = (
        ("--max-step-time", floors.max_step_s, "s"),
        ("--max-latency", floors.max_latency_s, "s"),
        ("--min-network", floors.min_network_bytes_per_s, "B/s"),
        ("--min-storage", floors.min_storage_bytes_per_s, "B/s"),
    )
    return [f"{flag}={value!r}{unit}" for flag, value, unit in given if value]


def batch_job(
    system: System, system_file: Path, floors: Floors, format_name: str, out: Path | None
) -> tuple[BatchJob, Path]:
    """The job, and where it saves its report."""
    job = on_system.batch_job("doctor", system, system_file, [], [out.absolute().parent] if out else [])
    if out is None:
        format_name = "json" if format_name == "text" else format_name
        out = job.folder / f"report.{format_name}"
    out = out.absolute()
    return replace(job, flags=[*_floor_flags(floors), f"--format={format_name}", f"--out={out}"]), out


def submit(job: BatchJob, report: Path, wait: bool) -> tuple[int, str | None]:
    """The exit status, and the saved report if the job was waited for and left one."""
    meanwhile = f"Nothing has been examined yet. The report will be in {report}"
    return on_system.submit_for_report(job, report, wait, meanwhile)
