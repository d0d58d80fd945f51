"""A trial as a Slurm batch job. Its output has the text, and its JSON is always saved as well."""

from dataclasses import replace
from pathlib import Path

from fractalbench.harness.config.system import System
from fractalbench.harness.launch.batch import BatchJob
from fractalbench.harness.runs import on_system
from fractalbench.harness.trial.running import TrialRequest


def _flags(request: TrialRequest) -> list[str]:
    given = {
        "--steps": request.steps,
        "--layouts": request.layouts,
        "--input": request.input,
        "--point": request.point,
        "--max-epoch-time": request.max_epoch_time_s,
    }
    return [f"{flag}={value}" for flag, value in given.items() if value is not None]


def batch_job(system: System, request: TrialRequest, out: Path | None) -> tuple[BatchJob, Path]:
    """The job, and where it saves its JSON."""
    folders = [out.absolute().parent] if out else []
    job = on_system.batch_job("trial", system, request.system_file, [], folders)
    out = (out or job.folder / "trial.json").absolute()
    return replace(job, flags=[*_flags(request), f"--out={out}"]), out


def submit(system: System, request: TrialRequest, out: Path | None, wait: bool) -> tuple[int, str | None]:
    """The exit status, and the trial's JSON if the job was waited for and came to a verdict."""
    job, saved = batch_job(system, request, out)
    meanwhile = f"Nothing has been timed or judged yet. The job will also save its figures in {saved}"
    return on_system.submit_for_report(job, saved, wait, meanwhile)
