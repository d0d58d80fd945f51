"""The batch script. It needs only Slurm and the container runtime on the host.

It starts one `harness run`, in the image if there is one, and runs srun whenever that asks for it on its
standard output. So a batch job has the same orchestrator as any other campaign.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fractalbench.harness.launch.commands import Launcher
from fractalbench.reference.runtime.stop import EXIT_STATUS

MAX_WARNING_S = 300
MAX_REQUEUES = 200

_BODY = """
set -u
cd -- {directory} || exit 3
work={work}
harness=({harness})
launch() {{
{exports}    exec {rank} "$1"
}}

# Requests carry a word that no name or message can be mistaken for.
relay=$SLURM_JOB_ID-$RANDOM$RANDOM
requeue=no status=3
rm -f -- "$work/stop"
trap 'requeue=yes; : >"$work/stop"' USR1
trap ': >"$work/stop"' TERM

exec 3< <(trap : TERM; "${{harness[@]}}" --relay "$relay" </dev/null; echo "$relay exit $?")
while IFS= read -r line <&3 || (($? > 128)); do
    job=$work/${{line##* }}
    case $line in
    "$relay start "*)
        (
            trap : TERM
            launch "$job/launch.json" </dev/null >>"$job/console" 2>&1 &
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

if [[ $status = {stopped} && $requeue = yes ]] && ((${{SLURM_RESTART_COUNT:-0}} < {requeues})); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def seconds(time_limit: str) -> int:
    """Of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, dash, clock = time_limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _directive(words: Sequence[str]) -> str:
    """sbatch reads these itself: it knows quotes and backslashes, and expands nothing."""
    plain = all(shlex.quote(word) == word for word in words)
    escaped = ('"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"' for word in words)
    return f"#SBATCH {' '.join(words if plain else escaped)}"


def batch_script(
    launcher: Launcher,
    shape: tuple[int, int],
    directory: Path,
    work: Path,
    harness: Sequence[str],
    rank: Sequence[str],
) -> str:
    """`shape` is nodes and ranks on each. `rank` is the srun command, less the path of a launch file."""
    batch = launcher.batch
    warning = min(MAX_WARNING_S, seconds(batch.time_limit or "0") // 4) or MAX_WARNING_S
    site = {"partition": batch.partition, "account": batch.account, "time": batch.time_limit}
    options = [
        *("--job-name=fractalbench", f"--nodes={shape[0]}", f"--ntasks-per-node={shape[1]}", "--exclusive"),
        *("--requeue", "--open-mode=append", f"--signal=B:USR1@{warning}"),
        *(f"--{name}={value}" for name, value in site.items() if value),
    ]
    # The site's own options come last, since sbatch lets a later one win.
    directives = [*([option] for option in options), *([batch.options] if batch.options else [])]
    return "\n".join(["#!/bin/bash", *map(_directive, directives)]) + _BODY.format(
        directory=shlex.quote(str(directory)),
        work=shlex.quote(str(work)),
        harness=shlex.join(harness),
        rank=shlex.join(rank),
        exports="".join(f"    export {name}={shlex.quote(value)}\n" for name, value in launcher.env.items()),
        stopped=EXIT_STATUS,
        requeues=MAX_REQUEUES,
    )
