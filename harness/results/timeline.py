"""The course of one run, replayed from its log: its segments, its epochs and its time."""

from dataclasses import dataclass, field
from typing import Any

from fractalbench import rules
from fractalbench.harness.results.files import is_number
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.log import PHASES, Log, Record
from fractalbench.harness.terminal.text import quoted

# Ranks and hosts disagree about the time. Within a run that is harmless; at its ends it would move the score.
_STEP_BACK_MS = 1000
_END_SLACK_MS = 5
_END_SLACK_FRACTION = 0.001


@dataclass
class TimedSegment:
    start: Record
    description: Record | None
    """Its `segment_start`, which the first segment of a log may lack."""
    earliest: Record
    latest: Record
    longest_gap_ms: float = 0
    end: Record | None = None
    """None if it was killed."""

    @property
    def milliseconds(self) -> float:
        if self.end:
            return self.end.time_ms - self.start.time_ms
        stated = self.description.metadata.get("progress_interval_s") if self.description else None
        interval_s = max(rules.PROGRESS_INTERVAL_S, stated if isinstance(stated, int | float) else 0)
        # A log that was silent for longer than it promised may have been so again before the kill.
        return self.latest.time_ms - self.start.time_ms + max(1000 * interval_s, self.longest_gap_ms)


@dataclass
class Timeline:
    segments: list[TimedSegment] = field(default_factory=list)
    trained: list[Record] = field(default_factory=list)
    """The `epoch_stop` of each epoch, without those that a later segment repeated."""
    validated: list[Record] = field(default_factory=list)
    """Likewise each `eval_accuracy`."""
    epoch_ends: list[Record] = field(default_factory=list)
    """For each of those, the later of it and its `eval_stop`, so that neither alone can shorten an epoch."""
    training_seconds: dict[int, float] = field(default_factory=dict)
    """From `epoch_start` to `epoch_stop`, for each epoch that one segment trained whole."""
    validation_seconds: float = 0
    """From each `eval_start` to its `eval_accuracy`, repeated ones included."""
    last_epoch_start: Record | None = None
    awaits_loss: bool = False
    """Whether the log ends within a training or a validation, whose loss it therefore lacks."""
    stop: Record | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(segment.milliseconds for segment in self.segments) / 1000

    def elapsed(self, record: Record) -> float:
        """The seconds on the clock at a record."""
        *before, own = (segment for segment in self.segments if segment.start.index <= record.index)
        return (sum(segment.milliseconds for segment in before) + record.time_ms - own.start.time_ms) / 1000


def _position(value: Any) -> tuple[int, int] | None:
    if isinstance(value, dict) and all(type(value.get(key)) is int for key in ("epoch", "step")):
        return value["epoch"], value["step"]
    return None


class _Replay:
    """Takes a log's records in order, and notes each that cannot come where it does."""

    def __init__(self, log: Log) -> None:
        self.timeline = Timeline()
        self._log = log
        self._segment: TimedSegment | None = None
        # The record that is due next: PHASES[self._phase] of this epoch.
        self._epoch = 1
        self._phase = 0
        self._in_order = True
        self._starts_midway = False
        self._validating_ms = 0.0
        self._checkpoints: set[tuple[int, int]] = set()

    def _find(self, rule: str, record: Record, message: str) -> None:
        self.timeline.findings.append(Finding(rule, self._log.path, record.line, message))

    def take(self, record: Record) -> None:
        timeline = self.timeline
        key = record.key
        if key == "run_start":
            if timeline.segments:
                self._find("TIME-1", record, "this is a second run_start")
            else:
                self._open(record, None)
        elif key in (*PHASES, "run_stop", "segment_start", "segment_stop", "checkpoint"):
            if timeline.stop:
                what = "this is a second run_stop" if key == "run_stop" else f"{key} comes after run_stop"
                self._find("TIME-1", record, what)
            elif not timeline.segments:
                self._find("TIME-1", record, f"{key} comes before run_start")
            elif key == "segment_start":
                self._continue(record)
            elif self._segment is None:
                self._find("TIME-5", record, f"{key} comes between two segments, off the clock")
            else:
                self._within(self._segment, record)
        elif key in ("progress", "other") and self._segment:
            self._note_time(self._segment, record)

    def _open(self, start: Record, description: Record | None) -> None:
        self._segment = TimedSegment(start, description, start, start)
        self.timeline.segments.append(self._segment)

    def _continue(self, record: Record) -> None:
        """A `segment_start` describes the segment that `run_start` has just opened, or opens another."""
        before = self.timeline.segments[-1]
        is_first = (
            before.description is None and before.latest is before.start and len(self.timeline.segments) == 1
        )
        if is_first and abs(record.time_ms - before.start.time_ms) <= _STEP_BACK_MS:
            before.description = record
            self._note_time(before, record)
        else:
            if record.time_ms < before.latest.time_ms - _STEP_BACK_MS:
                self._find("TIME-5", record, "this segment starts before the one before it ended")
            if not is_number(record.metadata.get("progress_interval_s")):
                self._find("TIME-5", record, "this segment states no progress_interval_s")
            self._open(record, record)
        self._rewind(record)

    def _rewind(self, record: Record) -> None:
        """To the checkpoint that a `segment_start` names."""
        timeline = self.timeline
        named = record.metadata.get("checkpoint")
        position = _position(named)
        if named is not None and position not in self._checkpoints:
            self._find("TIME-5", record, f"no earlier segment wrote the checkpoint {quoted(named)}")
        epoch, step = position or (1, 0)
        self._epoch = max(1, epoch)
        self._phase = 0
        self._in_order = True
        self._starts_midway = step > 0
        if len(timeline.validated) < self._epoch - 1:
            self._find(
                "RUN-1", record, f"this segment starts in epoch {self._epoch}, which the run had not reached"
            )
        for records in (timeline.trained, timeline.validated, timeline.epoch_ends):
            del records[self._epoch - 1 :]
        timeline.last_epoch_start = None

    def _note_time(self, segment: TimedSegment, record: Record) -> None:
        gap = record.time_ms - segment.latest.time_ms
        if gap >= 0:
            segment.latest = record
            segment.longest_gap_ms = max(segment.longest_gap_ms, gap)
        elif record.key != "other":
            if record.time_ms < segment.earliest.time_ms:
                segment.earliest = record
            if gap < -_STEP_BACK_MS:
                self._find(
                    "TIME-1", record, f"{record.key} is {-gap / 1000:g} s earlier than a record before it"
                )

    def _within(self, segment: TimedSegment, record: Record) -> None:
        self._note_time(segment, record)
        if record.key in PHASES:
            self._follow_epochs(record)
        elif record.key == "checkpoint":
            position = _position(record.value)
            if position and position[0] == self._epoch:
                self._checkpoints.add(position)
            elif self._in_order:
                self._find(
                    "TIME-5", record, f"the run is in epoch {self._epoch}, not at {quoted(record.value)}"
                )
        else:
            segment.end = record
            self._segment = None
            if record.key == "run_stop":
                self.timeline.stop = record
                if self._phase and self._in_order and record.metadata.get("status") == "success":
                    self._find("RUN-1", record, f"{PHASES[self._phase]} of epoch {self._epoch} is missing")

    def _follow_epochs(self, record: Record) -> None:
        number = record.metadata.get("epoch_num")
        expected = is_number(number) and (record.key, number) == (PHASES[self._phase], self._epoch)
        if not expected and self._in_order:
            found = f"{record.key} of epoch {quoted(number)}"
            self._find("RUN-1", record, f"{PHASES[self._phase]} of epoch {self._epoch} is due, not {found}")
        # After a fault, follow the log, so that one gap gives one finding.
        self._in_order = expected
        if type(number) is int:
            self._epoch = number
        self._keep(record)
        self._phase = (PHASES.index(record.key) + 1) % len(PHASES)
        if self._phase == 0:
            self._epoch += 1

    def _keep(self, record: Record) -> None:
        timeline = self.timeline
        if record.key == "epoch_start":
            timeline.last_epoch_start = record
        elif record.key == "epoch_stop":
            timeline.trained.append(record)
            start = timeline.last_epoch_start
            if start and self._in_order and not self._starts_midway and record.time_ms > start.time_ms:
                timeline.training_seconds[self._epoch] = (record.time_ms - start.time_ms) / 1000
            self._starts_midway = False
        elif record.key == "eval_start":
            self._validating_ms = record.time_ms
        elif record.key == "eval_accuracy":
            timeline.validated.append(record)
            timeline.epoch_ends.append(record)
            if self._in_order:
                timeline.validation_seconds += max(0, record.time_ms - self._validating_ms) / 1000
        elif self._in_order and timeline.epoch_ends and record.time_ms > timeline.epoch_ends[-1].time_ms:
            timeline.epoch_ends[-1] = record

    def finish(self) -> None:
        self.timeline.awaits_loss = PHASES[self._phase] in ("epoch_stop", "eval_accuracy")
        for key, present in (("run_start", self.timeline.segments), ("run_stop", self.timeline.stop)):
            if not present and not self._log.all(key):
                self.timeline.findings.append(Finding("TIME-1", self._log.path, 0, f"there is no {key}"))
        for segment in self.timeline.segments:
            slack = max(_END_SLACK_MS, _END_SLACK_FRACTION * segment.milliseconds)
            if segment.milliseconds <= 0 and segment.end:
                if segment.milliseconds < 0 or len(self.timeline.segments) == 1:
                    self._find(
                        "TIME-1", segment.end, f"{segment.end.key} is not later than {segment.start.key}"
                    )
            elif segment.earliest.time_ms < segment.start.time_ms - slack:
                self._find(
                    "TIME-1", segment.start, f"{segment.start.key} is later than {segment.earliest.key}"
                )
            elif segment.end and segment.latest.time_ms > segment.end.time_ms + slack:
                self._find("TIME-1", segment.end, f"{segment.end.key} is earlier than a record before it")


def replay(log: Log) -> Timeline:
    replaying = _Replay(log)
    for record in log.records:
        replaying.take(record)
    replaying.finish()
    return replaying.timeline
