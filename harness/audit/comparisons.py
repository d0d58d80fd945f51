"""The audit's comparisons of a log with what the reference computed. rules/RULES.md states the tolerances."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from fractalbench import rules
from fractalbench.harness.results.files import is_number
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.run import Run
from fractalbench.harness.terminal.text import counted
from fractalbench.reference.job import Outcome
from fractalbench.reference.runtime.errors import RunError


@dataclass(frozen=True)
class Evaluation:
    """What the reference computed for a run. A loss that is not finite is None."""

    precision: str
    dice: float
    validation_loss: float | None
    first_losses: list[float | None]

    @classmethod
    def of(cls, outcome: Outcome, precision: str) -> Self:
        measured = outcome.measured
        if "validation_loss" not in measured:
            raise RunError("the ranks run an earlier release, which reports too little. Rebuild the image.")
        return cls(precision, measured["dice"], measured["validation_loss"], measured["first_losses"])


def _tolerance(run: Run, reviewers_precision: str, name: str) -> float:
    """The wider of those of the submitter's and the reviewer's precisions."""
    precisions = (run.stated.settings.precision, reviewers_precision)
    return float(max(rules.table("tolerances")[precision][name] for precision in precisions))


def _differs(logged: float, computed: float | None, relative: float) -> bool:
    return computed is None or not abs(logged - computed) <= relative * computed


def _shown(loss: float | None) -> str:
    return "none that is finite" if loss is None else f"{loss:.6g}"


def _compared_losses(run: Run) -> list[float]:
    logged: list[float] = run.first_losses.value if run.first_losses else []
    # An optimiser of the submitter's choice has acted on every loss but the first.
    return logged if run.stated.is_closed else logged[:1]


def in_words(run: Run, evaluation: Evaluation) -> str:
    """What was computed, beside what was logged."""
    last = run.timeline.validated[-1]
    return (
        f"Dice {evaluation.dice:.6f}, logged {last.value:.6f}; "
        f"validation loss {_shown(evaluation.validation_loss)}, logged {_shown(last.metadata['loss'])}; "
        f"{counted(len(_compared_losses(run)), 'step')} replayed"
    )


def weights_findings(run: Run, evaluation: Evaluation) -> Iterator[Finding]:
    """The weights must give the run's last validation."""
    last = run.timeline.validated[-1]
    # What one false voxel of an absent class costs.
    flip = 1 / (run.stated.eval_samples * run.stated.settings.n_categories)
    flips = _tolerance(run, evaluation.precision, "dice_flips")
    if abs(evaluation.dice - last.value) > flips * flip:
        message = (
            f"the weights give Dice {evaluation.dice:.4f}, not {last.value:.4f}: over {flips:g} flips apart"
        )
        yield run.finding("AUDIT-2", last, message)
    loss = last.metadata["loss"]
    if _differs(loss, evaluation.validation_loss, _tolerance(run, evaluation.precision, "validation_loss")):
        message = (
            f"the validation loss is {loss:.6g}, and the weights give {_shown(evaluation.validation_loss)}"
        )
        yield run.finding("AUDIT-2", last, message)


def replay_findings(run: Run, evaluation: Evaluation) -> Iterator[Finding]:
    compared = _compared_losses(run)
    for step, (loss, computed) in enumerate(zip(compared, evaluation.first_losses, strict=False), start=1):
        allowed = _tolerance(run, evaluation.precision, "first_loss" if step == 1 else "later_losses")
        if _differs(loss, computed, allowed):
            message = f"the loss of step {step} is {loss:.6g}, and the reference computes {_shown(computed)}"
            yield run.finding("AUDIT-3", run.first_losses, message)
            return


def _course_findings(run: Run, rerun: Run, reviewers_precision: str) -> Iterator[Finding]:
    limits = rules.table("tolerances")["rerun"]
    is_exact = {run.stated.settings.precision, reviewers_precision} == {"fp32"}
    if is_exact:
        limits = limits | limits["in_fp32"].get(run.stated.problem, {})
    # Later, rounding alone lets two honest runs drift apart.
    epochs = limits["compared_epochs"]
    pairs = [
        *zip(run.timeline.trained[:epochs], rerun.timeline.trained, strict=False),
        *zip(run.timeline.validated[:epochs], rerun.timeline.validated, strict=False),
    ]
    for claimed, computed in sorted(pairs, key=lambda pair: pair[0].index):
        loss = claimed.metadata["loss"]
        expected = computed.metadata["loss"]
        if is_number(loss) and _differs(loss, expected, limits["loss"]):
            message = f"the loss of this {claimed.key} is {loss:.4g}, and {expected:.4g} in the rerun"
            yield run.finding("AUDIT-4", claimed, message)
            return
        if claimed.key == "eval_accuracy" and abs(claimed.value - computed.value) > limits["dice"]:
            message = f"this Dice is {claimed.value:.4f}, and {computed.value:.4f} in the rerun"
            yield run.finding("AUDIT-4", claimed, message)
            return


def rerun_findings(run: Run, rerun: Run, reviewers_precision: str) -> Iterator[Finding]:
    yield from _course_findings(run, rerun, reviewers_precision)
    limits = rules.table("tolerances")["rerun"]
    slack = max(limits["epochs"], limits["epochs_fraction"] * run.epochs)
    if run.succeeded and (not rerun.succeeded or rerun.epochs > run.epochs + slack):
        took = f"took {rerun.epochs}" if rerun.succeeded else "did not reach the target"
        yield run.finding(
            "AUDIT-4", run.timeline.stop, f"the run took {run.epochs} epoch(s), and the rerun {took}"
        )
