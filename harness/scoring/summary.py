"""A result's figures, as a pure function of its five logs and their energies. summary.json holds them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, Self

from fractalbench import rules
from fractalbench.harness.config.settings import resolve
from fractalbench.harness.planning import estimates
from fractalbench.harness.results.run import Run
from fractalbench.harness.results.values import PeakMemory
from fractalbench.harness.scoring import score
from fractalbench.harness.scoring.convergence import ConvergencePoint
from fractalbench.harness.scoring.epoch_times import epoch_times
from fractalbench.harness.scoring.estimate import Estimate

FORMAT_VERSION = 1
_MEDIAN = 2  # Its place among the five quantiles of a log's rank_times.
_SCORE_KEYS = (
    *("epochs", "measured_time_s", "time_to_train_s", "fom", "fom_interval", "spread", "energy_j"),
    *("epoch_time_s", "epoch_time_interval", "first_epoch_time_s"),
)


@dataclass(frozen=True)
class RunSummary:
    seed: int
    status: str
    epochs: int
    dice: float | None
    time_to_train_s: float
    energy_j: float | None
    segments: int
    first_epoch_time_s: float | None
    epoch_time_s: float | None
    """The mean of its later epochs; None if it had only one."""
    step_time_s: float | None
    rank_times: Mapping[str, Any] | None
    """As in the log."""

    @classmethod
    def of(cls, run: Run, energy_j: float | None) -> Self:
        times = epoch_times(run)
        rank_times = run.measured.rank_times
        return cls(
            seed=run.stated.seed,
            status="success" if run.succeeded else "failed",
            epochs=run.epochs,
            dice=run.dice,
            time_to_train_s=run.timeline.seconds,
            energy_j=energy_j,
            segments=len(run.timeline.segments),
            first_epoch_time_s=times.first_s if times else None,
            epoch_time_s=times.later_s if times else None,
            step_time_s=run.measured.step_time_s,
            rank_times=rank_times.as_logged if rank_times else None,
        )

    @property
    def succeeded(self) -> bool:
        return self.status == "success"

    @property
    def outside_epochs_s(self) -> float:
        """Time on the clock that belongs to no epoch: interruptions, and all after the last validation."""
        in_epochs = (self.first_epoch_time_s or 0) + (self.epochs - 1) * (self.epoch_time_s or 0)
        return max(0.0, self.time_to_train_s - in_epochs)

    def or_slowest(self, value: float | None) -> float:
        """One of this run's figures, as a trimmed mean takes it: a failed run counts as the slowest."""
        return value if self.succeeded and value is not None else math.inf


def _has_later_epochs(runs: Sequence[RunSummary]) -> bool:
    return any(run.succeeded and run.epoch_time_s for run in runs)


def _epoch_time(runs: Sequence[RunSummary]) -> Estimate:
    """Of the later epochs. If every run ended after its first, that is all there is to time."""
    if _has_later_epochs(runs):
        timed = [run for run in runs if run.epoch_time_s or not run.succeeded]
        return Estimate.of_runs([run.or_slowest(run.epoch_time_s) for run in timed])
    return Estimate.of_runs([run.or_slowest(run.first_epoch_time_s) for run in runs])


def _convergence(epochs: float, point: ConvergencePoint | None) -> str:
    if point is None:
        return "not compared"
    return "too fast" if epochs < point.limit else "passed"


@dataclass(frozen=True)
class Score:
    convergence: str
    epochs: float
    measured_time_s: float
    time_to_train_s: float
    """The measured time, scaled up for a submitter's own code that needed fewer epochs than the reference."""
    fom: Estimate
    spread: float
    energy_j: float | None
    epoch_time: Estimate
    first_epoch_time_s: float

    @classmethod
    def of(
        cls, runs: Sequence[RunSummary], point: ConvergencePoint | None, is_reference: bool
    ) -> Self | None:
        """None if more than one run failed."""
        times = [run.or_slowest(run.time_to_train_s) for run in runs]
        measured = score.trimmed_mean(times)
        epochs = score.trimmed_mean([run.or_slowest(run.epochs) for run in runs])
        if measured is None or epochs is None:
            return None

        convergence = _convergence(epochs, point)
        factor = 1.0
        if point and convergence == "passed" and not is_reference:
            factor = max(1.0, point.mean / epochs)
        time = Estimate.around(measured * factor, score.half_width(times) * factor)
        finished = [run.time_to_train_s for run in runs if run.succeeded]
        energies = [runs[number].energy_j for number in score.fastest_first(times)[1:-1]]
        first_epoch = Estimate.of_runs([run.or_slowest(run.first_epoch_time_s) for run in runs])
        return cls(
            convergence=convergence,
            epochs=epochs,
            measured_time_s=measured,
            time_to_train_s=time.value,
            fom=time.as_fom(),
            spread=(max(finished) - min(finished)) / measured,
            energy_j=None if None in energies else statistics.fmean(filter(None, energies)) * factor,
            epoch_time=_epoch_time(runs),
            first_epoch_time_s=first_epoch.value,
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "convergence": self.convergence,
            "epochs": self.epochs,
            "measured_time_s": self.measured_time_s,
            "time_to_train_s": self.time_to_train_s,
            "fom": self.fom.value,
            "fom_interval": self.fom.interval,
            "spread": self.spread,
            "energy_j": self.energy_j,
            "epoch_time_s": self.epoch_time.value,
            "epoch_time_interval": self.epoch_time.interval,
            "first_epoch_time_s": self.first_epoch_time_s,
        }


@dataclass(frozen=True)
class LoggedLayout:
    nodes: int
    ranks: int
    replicas: int
    shards: tuple[int, ...]
    global_batch_size: int


@dataclass(frozen=True)
class SlowestRank:
    rank: int
    host: str
    excess: float
    """Its input and compute time over the median rank's, less 1."""


@dataclass(frozen=True)
class Summary:
    """rules/schemas/summary.schema.json describes each field."""

    campaign: str
    date: datetime
    submitter: str
    system: str
    problem: str
    division: str
    implementation: str
    dataset_digest: str
    processor: str | None
    accelerator: str | None
    device: str
    precision: str
    layout: LoggedLayout
    study: Mapping[str, str] | None
    score: Score | None
    """None if more than one run failed."""
    step_time_s: float | None
    voxels_per_s: float | None
    flops_per_s: float | None
    peak_memory: PeakMemory | None
    slowest_rank: SlowestRank | None
    unfit_to_submit: tuple[str, ...]
    runs: tuple[RunSummary, ...]

    @property
    def scored(self) -> Score:
        """For code that is only given results with a score."""
        assert self.score is not None
        return self.score

    @property
    def has_later_epochs(self) -> bool:
        """If not, the epoch time is that of the first epoch."""
        return _has_later_epochs(self.runs)

    @property
    def dropped_runs(self) -> dict[int, str]:
        """The two that the score leaves out, by number, each with the reason."""
        if self.score is None:
            return {}
        fastest, *_, slowest = score.fastest_first([run.or_slowest(run.time_to_train_s) for run in self.runs])
        return {fastest: "fastest", slowest: "slowest" if self.runs[slowest].succeeded else "failed"}

    @property
    def fom(self) -> float | None:
        return self.score.fom.value if self.score else None

    @property
    def epoch_time_s(self) -> float | None:
        return self.score.epoch_time.value if self.score else None

    def as_json(self) -> dict[str, Any]:
        no_score = {"convergence": "not compared"} | dict.fromkeys(_SCORE_KEYS)
        return {
            "format_version": FORMAT_VERSION,
            "rules_version": rules.VERSION,
            "campaign": self.campaign,
            "date": f"{self.date:%Y-%m-%dT%H:%M:%SZ}",
            "submitter": self.submitter,
            "system": self.system,
            "problem": self.problem,
            "division": self.division,
            "implementation": self.implementation,
            "dataset_digest": self.dataset_digest,
            "processor": self.processor,
            "accelerator": self.accelerator,
            "device": self.device,
            "precision": self.precision,
            "layout": asdict(self.layout) | {"shards": list(self.layout.shards)},
            "study": self.study,
            **(self.score.as_json() if self.score else no_score),
            "step_time_s": self.step_time_s,
            "voxels_per_s": self.voxels_per_s,
            "flops_per_s": self.flops_per_s,
            "peak_memory": asdict(self.peak_memory) if self.peak_memory else None,
            "slowest_rank": asdict(self.slowest_rank) if self.slowest_rank else None,
            "unfit_to_submit": list(self.unfit_to_submit),
            "runs": [asdict(run) for run in self.runs],
        }


def _slowest_rank(runs: Sequence[Run]) -> SlowestRank | None:
    """Each run names only its ten slowest ranks, so the others count as the median."""
    excess: dict[tuple[int, str], float] = defaultdict(float)
    usual = 0.0
    for times in filter(None, (run.measured.rank_times for run in runs)):
        median = times.quantiles["input_s"][_MEDIAN] + times.quantiles["compute_s"][_MEDIAN]
        usual += median
        for slow in times.slowest:
            excess[slow.rank, slow.host] += slow.seconds["input_s"] + slow.seconds["compute_s"] - median
    if not usual > 1e-9:
        return None
    rank, host = max(excess, key=excess.__getitem__)
    return SlowestRank(rank, host, excess[rank, host] / usual)


def _peak_memory(runs: Sequence[Run]) -> PeakMemory | None:
    peaks = [run.measured.peak_memory for run in runs if run.measured.peak_memory]
    if not peaks:
        return None
    return PeakMemory(max(peak.host_bytes for peak in peaks), max(peak.accelerator_bytes for peak in peaks))


def summarise(
    runs: Sequence[Run],
    point: ConvergencePoint | None,
    energies: Sequence[float | None],
    unfit: Sequence[str],
) -> Summary:
    """`runs` are complete, ended, and in order. `energies` are their joules, `unfit` the storage rules
    that they break.
    """
    stated = runs[0].stated
    summaries = tuple(RunSummary.of(run, energy) for run, energy in zip(runs, energies, strict=True))
    step_times = [run.step_time_s for run in summaries if run.step_time_s]
    step_time = statistics.median(step_times) if step_times else None
    settings = resolve(runs[0].problem, {}, ranks=1)
    batch = stated.global_batch_size
    return Summary(
        campaign=stated.campaign,
        date=datetime.fromtimestamp(runs[0].timeline.segments[0].start.time_ms / 1000, UTC),
        submitter=stated.submission_org,
        system=stated.submission_platform,
        problem=stated.problem,
        division=stated.submission_division,
        implementation=stated.implementation,
        dataset_digest=stated.dataset_digest,
        processor=stated.machine.get("host_processor_model_name") or None,
        accelerator=stated.machine.get("accelerator_model_name") or None,
        device=stated.settings.device,
        precision=stated.settings.precision,
        layout=LoggedLayout(
            nodes=stated.number_of_nodes,
            ranks=stated.number_of_ranks,
            replicas=stated.replicas,
            shards=stated.settings.dc_num_shards,
            global_batch_size=batch,
        ),
        study=stated.study,
        score=Score.of(summaries, point if stated.is_closed else None, stated.is_reference),
        step_time_s=step_time,
        voxels_per_s=step_time and batch * settings.edge**3 / step_time,
        flops_per_s=step_time and batch * estimates.flops(settings) / step_time,
        peak_memory=_peak_memory(runs),
        slowest_rank=_slowest_rank(runs),
        unfit_to_submit=tuple(unfit),
        runs=summaries,
    )
