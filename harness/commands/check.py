"""`harness check`: the compliance checker."""

import os
from argparse import Namespace

from fractalbench.harness.compliance.checker import check_paths
from fractalbench.harness.compliance.formats import FORMATS
from fractalbench.reference.errors import InputError


def main(arguments: Namespace) -> int:
    if missing := [str(path) for path in arguments.paths if not os.path.lexists(path)]:
        raise InputError(f"{', '.join(missing)}: no such file or folder. Check the path.")
    verdicts = check_paths(arguments.paths)
    print(FORMATS[arguments.format](verdicts))
    return 0 if all(verdict.passed for verdict in verdicts) else 1
