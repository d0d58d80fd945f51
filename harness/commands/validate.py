"""`harness validate`: the schema, the division's rules and the fit to the machine. Writes nothing."""

from argparse import Namespace

from fractalbench.harness import console
from fractalbench.harness.config.faults import refusal
from fractalbench.harness.config.system import System, read_system
from fractalbench.harness.plan import make_plan
from fractalbench.harness.results import ResultFolder


def validate(arguments: Namespace, *, starting_here: bool) -> tuple[System, ResultFolder]:
    system = read_system(arguments.system)
    folder = ResultFolder.of(arguments.results, system.submitter, system.folder_name, system.problem.name)
    plan = make_plan(system, folder.path, starting_here=starting_here)
    console.say_rows(plan.rows)
    for warning in plan.warnings:
        console.warn(warning)
    if plan.faults:
        raise refusal(plan.faults)
    return system, folder


def main(arguments: Namespace) -> int:
    validate(arguments, starting_here=False)
    return 0
