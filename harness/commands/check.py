"""`harness check`: the compliance checker."""

from argparse import Namespace

from fractalbench.harness.compliance.acceptance import Acceptance
from fractalbench.harness.compliance.checker import check_paths
from fractalbench.harness.compliance.formats import FORMATS


def main(arguments: Namespace) -> int:
    acceptance, verdicts = Acceptance.of(arguments), check_paths(arguments.paths)
    for verdict in verdicts:
        acceptance.judge(verdict)
    print(FORMATS[arguments.format](verdicts))
    return 0 if all(verdict.passed for verdict in verdicts) else 1
