"""The text of a batch script. It needs only Slurm and the container runtime on the host.

It starts one harness, in the image if there is one, and runs srun whenever that asks for it on its standard
output (see `relay`). So a batch job has the same orchestrator as work anywhere else.
"""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from fractalbench.harness.launch import slurm
from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.settings import BatchSettings
from fractalbench.reference.runtime.stop import EXIT_STATUS

MAX_WARNING_S = 300
MAX_REQUEUES = 200

_BODY = """
set -u
cd -- {directory} || exit 3
work={work}
harness=({harness})
# The harness gives each step its share of the CPUs and its shape, which for the whole allocation is
# {step}
launch() {{
{exports}    exec srun "${{step[@]}}" {rank} "$job/launch.json"
}}

# Requests carry a word that no name or message can be mistaken for.
relay=$SLURM_JOB_ID-$RANDOM$RANDOM
requeue=no status=3
rm -f -- "$work/stop" "$work/exit-$SLURM_JOB_ID"
trap 'requeue=yes; : >"$work/stop"' USR1
trap ': >"$work/stop"' TERM

exec 3< <(trap : TERM; "${{harness[@]}}" --relay "$relay" </dev/null; echo "$relay exit $?")
while IFS= read -r line <&3 || (($? > 128)); do
    case $line in
    "$relay start "*)
        read -r _ _ escaped _ <<<"$line"
        printf -v job %b "$escaped"
        mapfile -t step <"$job/step"
        (
            trap : TERM
            launch </dev/null >>"$job/console" 2>&1 &
            echo $! >"$job/pid"
            while kill -0 $! 2>/dev/null; do wait $!; done
            wait $!
            echo $? >"$job/status"
        ) &
        ;;
    "$relay end "*) kill "$(<"$job/pid")" 2>/dev/null ;;
    "$relay exit "*) status=${{line##* }} && break ;;
    *) printf '%s\\n' "$line" ;;
    esac
done

echo "$status" >"$work/exit-$SLURM_JOB_ID"
{requeue}exit "$status"
"""
_REQUEUE = f"""\
if [[ $status = {EXIT_STATUS} && $requeue = yes ]] && ((${{SLURM_RESTART_COUNT:-0}} < {MAX_REQUEUES})); then
    scontrol requeue "$SLURM_JOB_ID"
fi
"""


def _directive(words: Sequence[str]) -> str:
    """sbatch reads these itself: it knows quotes and backslashes, and expands nothing."""
    plain = all(shlex.quote(word) == word for word in words)
    escaped = ('"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"' for word in words)
    return f"#SBATCH {' '.join(words if plain else escaped)}"


def header(name: str, batch: BatchSettings, shape: Shape, *, requeues: bool, independent: bool) -> str:
    warning_s = min(MAX_WARNING_S, slurm.seconds(batch.time_limit or "0") // 4) or MAX_WARNING_S
    named = {"partition": batch.partition, "account": batch.account, "time": batch.time_limit}
    options = [
        f"--job-name={name}",
        f"--nodes={shape.nodes}",
        f"--ntasks-per-node={shape.ranks_per_node}",
        *slurm.job_resources(batch),
        "--requeue" if requeues else "--no-requeue",
        "--open-mode=append",
        # Only work that can continue gains from stopping early.
        *([f"--signal=B:USR1@{warning_s}"] if requeues else []),
        *(["--no-kill"] if independent else []),
        *(f"--{key}={value}" for key, value in named.items() if value),
    ]
    lines = ["#!/bin/bash", *(_directive([option]) for option in options)]
    # The site's own options come last, since sbatch lets a later one win.
    return "\n".join([*lines, _directive(batch.options)] if batch.options else lines)


def body(
    work: Path,
    harness_argv: Sequence[str],
    step_options: Sequence[str],
    rank_argv: Sequence[str],
    env: Mapping[str, str],
    *,
    requeues: bool,
) -> str:
    """`rank_argv` is the site's options for srun and a rank's command, less the path of a launch file."""
    return _BODY.format(
        directory=shlex.quote(str(Path.cwd())),
        work=shlex.quote(str(work)),
        harness=shlex.join(harness_argv),
        step=shlex.join(step_options),
        rank=shlex.join(rank_argv),
        exports="".join(f"    export {name}={shlex.quote(value)}\n" for name, value in env.items()),
        requeue=_REQUEUE if requeues else "",
    )
