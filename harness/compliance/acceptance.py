"""Acceptance testing: the limits that a user set, and what they make of a checked result."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.compliance import gates, throughput_gates
from fractalbench.harness.compliance.checker import Verdict, check_result
from fractalbench.harness.compliance.gates import Gate
from fractalbench.harness.config.system import System
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.scoring.comparison import Comparison, is_far
from fractalbench.harness.scoring.equal_epochs import EqualEpochs, Workload, at_epochs
from fractalbench.harness.scoring.estimate import describe_change
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal.text import one_line
from fractalbench.reference.runtime.errors import InputError

DEFAULT_TOLERANCE = 5.0
# Below this share of a run's time, the epoch time says too little of the run to be left without a warning.
_LEAST_EXPLAINED = 0.5


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    """With an ACCEPT-1 finding for each gate that failed, or that could not be applied."""
    gates: tuple[Gate, ...] = ()
    remarks: tuple[str, ...] = ()
    equal_epochs: EqualEpochs | None = None
    """If it was asked for."""

    def rows(self) -> list[tuple[str, str]]:
        gate_rows = [("gate", str(gate)) for gate in self.gates]
        return gate_rows + [("remark", one_line(remark)) for remark in self.remarks]

    def lines(self) -> list[str]:
        return [f"{name:<14}{text}" for name, text in self.rows()]


def discrediting_fault(verdict: Verdict) -> Finding | None:
    """The first fault that makes its figures worthless. One that only leaves it unfit to submit does not."""
    summary = verdict.summary or verdict.throughput
    excused = summary.unfit_to_submit if summary else ()
    return next((one for one in verdict.findings if one.is_fault and one.rule not in excused), None)


def read_baseline(path: Path) -> Summary | ThroughputSummary:
    if not path.is_dir():
        raise InputError(f"the baseline {path} is not a folder. Name the one that holds a result's logs.")
    verdict = check_result(path)
    if verdict.passed and (summary := verdict.summary or verdict.throughput):
        return summary
    faults = [f"{one.rule}: {one.message}. {one.remedy}" for one in verdict.findings if one.is_fault]
    cause = one_line(faults[0]) if faults else "Name one."
    raise InputError(f"the baseline {path} is no result that passes `harness check`. {cause}")


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    min_fom: float | None = None
    baseline: Summary | ThroughputSummary | None = None
    tolerance: float = DEFAULT_TOLERANCE
    """Per cent of the baseline's FOM, or of its epochs an hour."""
    equal_epochs: float | None = None
    """If given, FOMs are judged at this many epochs."""
    max_epoch_time: float | None = None

    @property
    def is_given(self) -> bool:
        return any((self.min_fom, self.baseline, self.equal_epochs, self.max_epoch_time))

    def _obstacle(self, workload: Workload) -> str | None:
        baseline = Workload.of(self.baseline) if self.baseline else None
        if baseline and (mismatch := workload.mismatch(baseline)):
            return mismatch
        if workload.is_throughput and self.min_fom:
            return "a throughput result has no FOM, and is judged by --baseline or --max-epoch-time"
        return workload.unequal_epochs(baseline) if self.equal_epochs else None

    def require_comparable(self, system: System) -> None:
        """Before any training, so that no allocation is spent on a result that cannot be judged."""
        workload = Workload(system.problem.name, system.division, system.global_batch, bool(system.instances))
        if obstacle := self._obstacle(workload):
            raise InputError(f"{obstacle}. Name another result, or change the gates.")

    def judge(self, verdict: Verdict) -> Judgement:
        if not self.is_given:
            return Judgement(verdict)
        summary = verdict.summary or verdict.throughput
        if summary is None or (isinstance(summary, Summary) and summary.score is None):
            return _refused(verdict, "there is no FOM to accept")
        if obstacle := self._obstacle(Workload.of(summary)):
            return _refused(verdict, obstacle)
        if discrediting_fault(verdict):
            return Judgement(verdict, remarks=("No gate was applied, since the result breaks the rules.",))

        if isinstance(summary, Summary):
            judgement = self._judge_runs(verdict, summary)
        else:
            judgement = self._judge_instances(verdict, summary)
        shortfalls = filter(None, (gate.shortfall for gate in judgement.gates))
        verdict.add(Finding("ACCEPT-1", verdict.path, 0, shortfall) for shortfall in shortfalls)
        return judgement

    def _judge_runs(self, verdict: Verdict, summary: Summary) -> Judgement:
        applied = []
        comparison = None
        if self.min_fom:
            applied.append(gates.minimum_fom(summary, self.min_fom, self.equal_epochs))
        if isinstance(self.baseline, Summary):
            comparison = Comparison.of(summary, self.baseline, self.equal_epochs)
            applied.append(gates.near_baseline(comparison, self.tolerance, self.equal_epochs))
        if self.max_epoch_time:
            applied.append(gates.maximum_epoch_time(summary, self.max_epoch_time))
        equal_epochs = EqualEpochs.of(summary, self.equal_epochs) if self.equal_epochs else None
        return Judgement(verdict, tuple(applied), tuple(self._remarks(summary, comparison)), equal_epochs)

    def _judge_instances(self, verdict: Verdict, summary: ThroughputSummary) -> Judgement:
        applied = []
        if isinstance(self.baseline, ThroughputSummary):
            if not summary.epochs_per_hour or not self.baseline.epochs_per_hour:
                return _refused(verdict, "this result or its baseline has no epochs an hour to compare")
            applied.append(throughput_gates.near_baseline(summary, self.baseline, self.tolerance))
        if self.max_epoch_time:
            if not summary.slowest_first:
                return _refused(verdict, "no instance left an epoch time to accept")
            applied.append(throughput_gates.maximum_epoch_time(summary, self.max_epoch_time))
        return Judgement(verdict, tuple(applied))

    def _remarks(self, summary: Summary, comparison: Comparison | None) -> Iterator[str]:
        if comparison:
            yield from comparison.remarks()
            if comparison.equal_epochs_fom and not self.equal_epochs:
                yield (
                    f"With both {at_epochs(comparison.at_epochs)}, the FOM is "
                    f"{describe_change(comparison.equal_epochs_fom)} on the baseline's. --equal-epochs "
                    "judges by that, and leaves luck out."
                )
        elif self.equal_epochs or self.max_epoch_time:
            yield from _unanchored(summary, self.equal_epochs)
        score = summary.scored
        explained = score.epochs * score.epoch_time.value / score.measured_time_s
        if self.max_epoch_time and explained < _LEAST_EXPLAINED:
            yield (
                f"Epochs of that length make up only {explained:.0%} of the time to train. The rest is in "
                "the first epoch or outside the epochs, and only a gate on the FOM sees it."
            )


def _unanchored(summary: Summary, epochs: float | None) -> Iterator[str]:
    """Without a baseline nothing ties a limit to a global batch, and a larger one has quicker epochs."""
    batch = summary.layout.global_batch_size
    usual_batch = rules.problems()[summary.problem].global_batch
    if batch != usual_batch:
        yield (
            f"The global batch is {batch}, and the problem's own {usual_batch}. The batch changes the time "
            "of an epoch and the epochs needed, so make sure that any limit was set for this one."
        )
    if epochs is None:
        return
    if is_far(summary.scored.epochs / epochs):
        yield (
            f"The runs needed {summary.scored.epochs:.2f} epochs, far from {epochs:g}. A machine that "
            "computes wrongly can show that way, and so can a number that was meant for other settings."
        )
    if epochs > 1 and not summary.has_later_epochs:
        yield "No run had a second epoch, so the cold first epoch stands in for later ones."


def _refused(verdict: Verdict, reason: str) -> Judgement:
    verdict.add([Finding("ACCEPT-1", verdict.path, 0, reason)])
    return Judgement(verdict)
