"""The rules that hold between the five logs of a result."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.folder import LOG_NAME
from fractalbench.harness.results.run import Run
from fractalbench.harness.terminal.text import quoted

_CLOCK_SKEW_MS = 1000
_SHARED = (
    *("submission_org", "submission_division", "submission_status", "submission_platform", "problem"),
    *("implementation", "implementation_digest", "reference_digest", "software", "container", "staged"),
    *("global_batch_size", "number_of_nodes", "number_of_ranks", "accelerators_per_node", "study"),
)


def five_runs(runs: Sequence[Run], folder: Path) -> Iterator[Finding]:
    numbers = [run.values["run"] for run in runs if "run" in run.values]
    if len(runs) != rules.RUNS:
        yield Finding("SCORE-1", folder, 0, f"there are {len(runs)} logs, not {rules.RUNS}")
    elif len(numbers) == rules.RUNS and (absent := set(range(rules.RUNS)) - set(numbers)):
        yield Finding("SCORE-1", folder, 0, f"run {min(absent)} is missing, and another stands twice")
    for run in runs:
        named = LOG_NAME.fullmatch(run.path.name)
        if named and run.values.get("run", int(named[1])) != int(named[1]):
            yield run.finding("SCORE-1", "run", f"this is the log of run {run.values['run']}")


def seeds_differ(runs: Sequence[Run]) -> Iterator[Finding]:
    for first, second in itertools.combinations(runs, 2):
        if first.values["seed"] == second.values["seed"]:
            yield second.finding("SCORE-2", "seed", f"{first.path.name} has the same seed")


def runs_form_one_chain(runs: Sequence[Run]) -> Iterator[Finding]:
    if runs[0].values["run"] == 0 and runs[0].values["previous_log_digest"] is not None:
        yield runs[0].finding("SCORE-3", "previous_log_digest", "run 0 names a run before it")
    for before, run in itertools.pairwise(runs):
        if run.values["campaign"] != before.values["campaign"]:
            yield run.finding("SCORE-3", "campaign", f"{before.path.name} is of another campaign")
        elif run.values["previous_log_digest"] != before.log.digest():
            message = f"this run did not follow {before.path.name} as that log now stands"
            yield run.finding("SCORE-3", "previous_log_digest", message)


def runs_are_distinct(runs: Sequence[Run]) -> Iterator[Finding]:
    def traces(run: Run) -> dict[str, object]:
        return {
            "final weights": run.values["weights_digest"] if run.succeeded else None,
            "first losses": run.first_losses and run.first_losses.value,
            "validation losses": [record.metadata.get("loss") for record in run.timeline.validated],
        }

    for first, second in itertools.combinations(runs, 2):
        theirs = traces(first)
        if same := [name for name, trace in traces(second).items() if trace and trace == theirs[name]]:
            yield second.finding("SCORE-4", None, f"{first.path.name} has the same {' and '.join(same)}")
    for before, run in itertools.pairwise(runs):
        if before.timeline.stop and run.timeline.segments:
            start = run.timeline.segments[0].start
            if start.time_ms < before.timeline.stop.time_ms - _CLOCK_SKEW_MS:
                yield run.finding("SCORE-4", start, f"this run starts before {before.path.name} stops")


def settings_are_shared(runs: Sequence[Run]) -> Iterator[Finding]:
    keys = [*_SHARED, *(key for key in rules.schema("settings")["properties"] if key != "training_seed")]

    def stated(run: Run) -> dict[str, object]:
        models = {
            key: text for key, text in run.values.get("machine", {}).items() if key.endswith("model_name")
        }
        return {key: run.values.get(key) for key in keys} | {"machine": models}

    all_stated = [stated(run) for run in runs]
    for key in all_stated[0]:
        values = [one[key] for one in all_stated]
        usual = max(values, key=values.count)
        for run, value in zip(runs, values, strict=True):
            if value != usual:
                yield run.finding(
                    "DIV-2", key, f"{key} is {quoted(value)} here and {quoted(usual)} in other runs"
                )


def check_campaign(runs: Sequence[Run], folder: Path) -> Iterator[Finding]:
    """`runs` are in the order of their numbers."""
    yield from five_runs(runs, folder)
    if complete := [run for run in runs if run.is_complete]:
        for rule in (seeds_differ, runs_are_distinct, settings_are_shared):
            yield from rule(complete)
        if len(complete) == len(runs):
            yield from runs_form_one_chain(runs)
