"""The flags of acceptance testing, which `run` and `check` share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress

from fractalbench.harness.commands.flags import path, per_cent, positive_number
from fractalbench.harness.compliance.acceptance import DEFAULT_TOLERANCE, Acceptance, read_baseline
from fractalbench.harness.scoring.equal_epochs import Workload
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.reference.runtime.errors import InputError

_MOST_EPOCHS = 1_000_000
# The value of --equal-epochs when no number follows it.
BASELINES_EPOCHS = 0


def epoch_count(text: str) -> float:
    with suppress(ValueError):
        if 1 <= float(text) <= _MOST_EPOCHS:
            return float(text)
    raise ArgumentTypeError(
        f"{text!r} is not a number of epochs from 1 to {_MOST_EPOCHS:,}, such as 4. Paths go before this flag"
    )


def add_gates(command: ArgumentParser) -> None:
    flags = command.add_argument_group("acceptance testing")
    flags.add_argument("--min-fom", type=positive_number, metavar="FOM", help="exit with 1 below this FOM")
    flags.add_argument("--baseline", type=path, metavar="RESULT_DIR", help="or below this earlier result's")
    flags.add_argument("--tolerance", type=per_cent, metavar="N%", help="by more than this; default: 5%%")
    flags.add_argument(
        "--equal-epochs",
        type=epoch_count,
        nargs="?",
        const=BASELINES_EPOCHS,
        metavar="E",
        help="judge FOMs as if every run had needed E epochs, which leaves luck out; default: the baseline's",
    )
    flags.add_argument(
        "--max-epoch-time",
        type=positive_number,
        metavar="S",
        help="exit with 1 if an epoch takes more seconds than this",
    )


def _equal_epochs(given: float | None, baseline: Summary | ThroughputSummary | None) -> float | None:
    if given is None:
        return None
    if baseline is None:
        if given == BASELINES_EPOCHS:
            raise InputError("--equal-epochs needs a number of epochs, or --baseline. Give one of them.")
        return given
    reason = Workload.of(baseline).unequal_epochs()
    if reason or not isinstance(baseline, Summary):
        raise InputError(f"{reason}. Leave out --equal-epochs, or name another baseline.")
    return baseline.scored.epochs if given == BASELINES_EPOCHS else given


def read_gates(arguments: Namespace) -> Acceptance:
    baseline = read_baseline(arguments.baseline) if arguments.baseline else None
    if arguments.tolerance is not None and baseline is None:
        raise InputError("--tolerance needs --baseline. Name the earlier result.")
    return Acceptance(
        min_fom=arguments.min_fom,
        baseline=baseline,
        tolerance=DEFAULT_TOLERANCE if arguments.tolerance is None else arguments.tolerance,
        equal_epochs=_equal_epochs(arguments.equal_epochs, baseline),
        max_epoch_time=arguments.max_epoch_time,
    )


def gate_argv(arguments: Namespace, acceptance: Acceptance) -> list[str]:
    """The same gates, for a command that runs later and perhaps elsewhere."""
    options = {
        "--min-fom": arguments.min_fom,
        "--baseline": arguments.baseline and arguments.baseline.absolute(),
        "--tolerance": None if arguments.tolerance is None else f"{arguments.tolerance}%",
        "--equal-epochs": acceptance.equal_epochs,
        "--max-epoch-time": arguments.max_epoch_time,
    }
    return [f"{name}={value}" for name, value in options.items() if value is not None]
