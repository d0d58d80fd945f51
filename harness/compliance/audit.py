"""The audit's comparisons of a log with what the reference computed. rules/RULES.md states the tolerances."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fractalbench import rules
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.run import Run


def _tolerance(precisions: Sequence[str], name: str) -> float:
    """The widest of those of the submitter's and the reviewer's precisions."""
    return float(max(rules.table("tolerances")[precision][name] for precision in precisions))


def _differs(logged: float, computed: float | None, relative: float) -> bool:
    return computed is None or not abs(logged - computed) <= relative * computed


def dice_findings(run: Run, dice: float, precision: str) -> Iterator[Finding]:
    """A flip is what one false voxel of an absent class costs."""
    flip = 1 / (run.values["eval_samples"] * run.values["n_categories"])
    allowed = _tolerance([run.values["precision"], precision], "dice_flips")
    if run.dice is not None and abs(dice - run.dice) > allowed * flip:
        message = f"the weights give Dice {dice:.4f}, not {run.dice:.4f}: over {allowed:g} flips apart"
        yield run.finding("AUDIT-2", run.timeline.validated[-1], message)


def replay_findings(run: Run, measured: Mapping[str, Any], precision: str) -> Iterator[Finding]:
    logged = run.first_losses.value if run.first_losses else []
    # An optimiser of the submitter's choice has acted on every loss but the first.
    compared = logged if run.values["submission_division"] == "closed" else logged[:1]
    for step, (loss, computed) in enumerate(zip(compared, measured["first_losses"], strict=False), start=1):
        allowed = _tolerance(
            [run.values["precision"], precision], "first_loss" if step == 1 else "later_losses"
        )
        if _differs(loss, computed, allowed):
            message = f"the loss of step {step} is {loss:.6g}, and the reference computes {computed}"
            yield run.finding("AUDIT-3", run.first_losses, message)
            return


def rerun_findings(run: Run, rerun: Run) -> Iterator[Finding]:
    limits = rules.table("tolerances")["rerun"]
    for claimed, computed in (
        (run.timeline.trained, rerun.timeline.trained),
        (run.timeline.validated, rerun.timeline.validated),
    ):
        # Later, rounding alone lets two honest runs drift apart.
        for record, other in zip(claimed[: limits["compared_epochs"]], computed, strict=False):
            loss, expected = record.metadata["loss"], other.metadata["loss"]
            if _differs(loss, expected, limits["loss"]):
                message = f"the loss of this {record.key} is {loss:.4g}, and {expected:.4g} in the rerun"
                yield run.finding("AUDIT-4", record, message)
                return
    slack = max(limits["epochs"], limits["epochs_fraction"] * run.epochs)
    if run.succeeded and (not rerun.succeeded or rerun.epochs > run.epochs + slack):
        took = f"took {rerun.epochs}" if rerun.succeeded else "did not reach the target"
        yield run.finding(
            "AUDIT-4", run.timeline.stop, f"the run took {run.epochs} epoch(s), and the rerun {took}"
        )
