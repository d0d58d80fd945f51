"""What Slurm says of itself, and the resources to ask it for."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fractalbench.harness.launch.launchers import Shape, without_rank
from fractalbench.harness.launch.settings import BatchSettings, LauncherSettings, has_option
from fractalbench.reference.runtime.errors import RunError, describe

_PATIENCE_S = 120
_GPU_OPTIONS = (
    *("--gres", "-G", "--gpus", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task"),
    *("--ntasks-per-gpu", "--tres-per-task"),
)
# After any of these, a step has fewer CPUs to share out than its job's variables say.
_CPU_OPTIONS = ("--cpus-per-gpu", "--hint", "--threads-per-core")
_CPU_CHOICES = (
    *("SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_HINT", "SLURM_THREADS_PER_CORE"),
    "SLURM_CPU_BIND",
)
CPU_VARIABLES = (*_CPU_CHOICES, "SLURM_JOB_CPUS_PER_NODE", "SLURM_CPUS_PER_TASK")
"""All that `step_cpus` reads in a batch job."""
# ASCII's separators of fields and records, since a script's path may hold blanks and line ends.
_FIELD = "\x1f"
_RECORD = "\x1e"


@dataclass(frozen=True)
class QueueEntry:
    """A job that has not ended."""

    id: str
    state: str
    reason: str
    elapsed: str
    start: str
    """Expected, while the job is pending; N/A if Slurm cannot tell."""
    script: Path


def ask(*argv: str, environment: Mapping[str, str] | None = None) -> str:
    """What one of Slurm's commands prints. Raises RunError."""
    # These variables hold a user's favourite filters and formats.
    given = os.environ if environment is None else environment
    plain = {name: value for name, value in given.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        answer = subprocess.run(
            argv, env=plain, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"{argv[0]} gave no answer in {_PATIENCE_S} s") from None
    except OSError as error:
        raise RunError(describe(error)) from error
    if answer.returncode:
        raise RunError(f"{argv[0]} failed: {os.fsdecode(answer.stderr).strip()}")
    return os.fsdecode(answer.stdout or answer.stderr)


def clusters(batch: BatchSettings) -> list[str]:
    """The option with which a job went to another cluster, for the commands that ask after it."""
    named = re.findall(r"(?:^| )(?:-M ?|--clusters?[= ])(\S+)", " ".join(batch.options))
    return [f"--clusters={name}" for name in named[-1:]]


def queue(options: Sequence[str] = ()) -> list[QueueEntry]:
    """This user's jobs."""
    fields = _FIELD.join(("", "%A", "%T", "%r", "%M", "%S", "%o")) + _RECORD
    text = ask("squeue", "--all", "--noheader", f"--user={os.getuid()}", f"--format={fields}", *options)
    records = (record.split(_FIELD)[1:] for record in text.split(_RECORD)[:-1])
    return [
        QueueEntry(job, state, reason, elapsed, start, Path(script))
        for job, state, reason, elapsed, start, script in records
    ]


def job_field(job: str, name: str, options: Sequence[str] = ()) -> str | None:
    """The rest of the line after `NAME=`. None once Slurm has forgotten the job, minutes after its end."""
    try:
        text = ask("scontrol", *options, "show", "job", job)
    except RunError:
        return None
    found = re.search(rf"(?:^|\s){name}=(.*)", text)
    return found[1] if found else None


@cache
def _is_alive(job: str) -> bool:
    try:
        return any(entry.id == job for entry in queue())
    except RunError:
        return True  # srun will say what is wrong.


def is_in_allocation() -> bool:
    """A terminal multiplexer or a notebook keeps the variables of a job long after its end."""
    return "SLURM_JOB_ID" in os.environ and _is_alive(os.environ["SLURM_JOB_ID"])


def _may_offer(word: str, *question: str) -> bool:
    """True also where Slurm cannot be asked, as inside the image."""
    try:
        return word in ask(*question)
    except RunError:
        return True


def _gpus(batch: BatchSettings) -> list[str]:
    """A Slurm that does not manage its nodes' GPUs refuses a job that asks for them, and hides none."""
    partition = [f"--partition={batch.partition}"] if batch.partition else []
    question = ("sinfo", "--all", "--noheader", "--format=%G", *partition, *clusters(batch))
    return (
        [f"--gres=gpu:{batch.gpus_per_node}"] if batch.gpus_per_node and _may_offer("gpu", *question) else []
    )


def job_resources(batch: BatchSettings) -> list[str]:
    """`--exclusive` alone gives a job only the default memory, and its steps no GPUs."""
    memory = [] if has_option(batch.options, "--mem", "--mem-per-cpu", "--mem-per-gpu") else ["--mem=0"]
    gpus = [] if has_option(batch.options, *_GPU_OPTIONS) else _gpus(batch)
    return ["--exclusive", *memory, *gpus]


def step_gpus(settings: LauncherSettings, environment: Mapping[str, str]) -> list[str]:
    """For a step in an allocation of the user's own, which may have asked for none."""
    inherited = (f"SLURM_{option[2:].replace('-', '_').upper()}" for option in _GPU_OPTIONS)
    if has_option(settings.options, *_GPU_OPTIONS) or any(name in environment for name in inherited):
        return []
    return _gpus(settings.batch)


def step_cpus(settings: LauncherSettings, shape: Shape, environment: Mapping[str, str]) -> list[str]:
    """An equal share of neighbouring cores for each rank, where Slurm's default may be a single one."""
    # The shell of `srun --pty` is a step, for whose CPUs the next step would wait for ever.
    options = ["--overlap"] if "SLURM_STEP_ID" in environment else []
    environment = without_rank(environment) | dict(settings.env)
    site_chooses = (
        has_option(settings.options, "-c", "--cpus-per-task", *_CPU_OPTIONS)
        or has_option(settings.batch.options, *_CPU_OPTIONS)
        or any(name in environment for name in _CPU_CHOICES)
        or any(re.search("(map|mask)_(cpu|ldom)", word) for word in settings.options)
    )
    # Such as 72(x2),36.
    counts = re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_JOB_CPUS_PER_NODE", ""))
    share = min(map(int, counts), default=0) // shape.ranks_per_node
    if site_chooses or not share:
        return options
    share = min(share, int(environment.get("SLURM_CPUS_PER_TASK", share)))
    # A wrapper is there to bind, and needs the whole node to choose from.
    binding = "none" if settings.wrapper else "cores"
    return [*options, f"--cpus-per-task={share}", f"--cpu-bind={binding}", "--distribution=block:block"]


def image_mpi(settings: LauncherSettings) -> list[str]:
    """For a vendor's code: the image's MPICH speaks PMI-2, whatever the site's default is."""
    if has_option(settings.options, "--mpi"):
        return []
    return ["--mpi=pmi2" if _may_offer("pmi2", "srun", "--mpi=list") else "--mpi=none"]


def seconds(time_limit: str) -> int:
    """Of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, dash, clock = time_limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
