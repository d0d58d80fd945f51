"""`harness audit`: re-derives a result's claims with the reference, on the reviewer's own machine."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.audit.audit import audit
from fractalbench.harness.audit.auditor import NotAuditedError
from fractalbench.harness.commands import flags
from fractalbench.harness.planning.runnable import read_systems
from fractalbench.harness.results.audit_record import AuditRecord, require_outside
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime.errors import InputError


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("result", type=flags.path, metavar="RESULT_DIR")
    command.add_argument("--rerun", type=int, metavar="RUN", help="also train this run again")
    command.add_argument(
        "--system", type=flags.path, metavar="FILE", help="your own system file, for its ranks and shards"
    )
    command.add_argument(
        "--out",
        type=flags.path,
        metavar="FILE",
        help="write the verdict there, for `harness report --audits`",
    )


def _may_be_replaced(path: Path) -> bool:
    """An earlier verdict may, and so may the empty file that mktemp makes."""
    if path.is_file() and not path.stat().st_size:
        return True
    try:
        AuditRecord.read(path)
    except InputError:
        return False
    return True


def _prepare(out: Path, result: Path) -> None:
    """Before the work, which may take hours."""
    require_outside(out, result)
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file for the verdict.")
    if out.exists() and not _may_be_replaced(out):
        raise InputError(f"{out} exists and is no audit's verdict, so it is not replaced. Name another file.")
    out.parent.mkdir(parents=True, exist_ok=True)


def main(arguments: Namespace) -> int:
    if arguments.out:
        _prepare(arguments.out, arguments.result)
    reviewer = read_systems(arguments.system)[-1] if arguments.system else None
    try:
        record = audit(arguments.result, reviewer, arguments.rerun)
    except NotAuditedError as error:
        console.say(f"NOT AUDITED {arguments.result}: {error}")
        return error.status
    if arguments.out:
        record.write(arguments.out)
        console.say(f"Wrote {arguments.out}")
    console.say(f"{'PASS' if record.passed else 'FAIL'} {arguments.result}")
    return 0 if record.passed else 1
