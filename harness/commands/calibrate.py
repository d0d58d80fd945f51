"""`harness calibrate`: reference convergence points from finished runs."""

import os
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.commands import flags
from fractalbench.harness.config.division import fixed_settings
from fractalbench.harness.results.folder import LOG_NAME
from fractalbench.harness.results.log import read_log
from fractalbench.harness.results.run import Run, read_run
from fractalbench.harness.scoring.convergence import LEAST_RUNS, Point
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime.errors import InputError


def _logs(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, _, names in sorted(os.walk(path)):
        yield from (
            Path(folder, name) for name in sorted(names) if name == "log.txt" or LOG_NAME.fullmatch(name)
        )


def _problem(run: Run) -> rules.Problem:
    """Any run that cannot count is refused, since leaving it out would bias the point."""
    values = run.values
    if values.get("implementation", "reference") != "reference" or values.get(
        "reference_digest"
    ) not in rules.table("releases"):
        raise InputError(f"{run.path} was not made by a released reference. Use only its runs.")
    if not run.succeeded or run.timeline.findings or not {"seed", "global_batch_size"} <= values.keys():
        raise InputError(f"{run.path} is not a whole run that reached the target. Finish or mend it.")
    for problem in rules.problems().values():
        if all(values.get(key) == fixed for key, fixed in fixed_settings(problem, "closed").items()):
            return problem
    raise InputError(f"{run.path} does not have the closed division's settings of any problem. Leave it out.")


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("paths", type=flags.path, nargs="+", metavar="RESULT_DIR")


def main(arguments: Namespace) -> int:
    epochs: dict[str, dict[int, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    for path in arguments.paths:
        logs = list(_logs(path))
        if not logs:
            raise InputError(f"{path} holds no log. Name folders of results or of `harness train`.")
        for log in logs:
            run = read_run(read_log(log, log.parent))
            by_seed = epochs[_problem(run).name][run.values["global_batch_size"]]
            # The same seed at another layout is the same computation, and no new evidence.
            by_seed.setdefault(run.values["seed"], run.epochs)

    lines = []
    for problem, batches in epochs.items():
        lines.append(f"{problem}:")
        for batch, by_seed in sorted(batches.items()):
            if len(by_seed) < LEAST_RUNS:
                raise InputError(
                    f"{problem} at a global batch of {batch} has {len(by_seed)} different seeds, and a point "
                    f"needs {LEAST_RUNS}. Add runs with other seeds."
                )
            counts = sorted(by_seed.values())
            point = Point.of(counts)
            lines.append(
                f"  {batch}: {counts}  # m {point.mean:g}, s {point.deviation:.5f}, limit {point.limit:.5f}"
            )
    console.say("\n".join(lines))
    return 0
