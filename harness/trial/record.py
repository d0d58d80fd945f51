"""A finished trial: its layouts from the fastest down, what is wrong, and its JSON."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fractalbench import rules
from fractalbench.harness.config.system import System
from fractalbench.harness.results import files
from fractalbench.harness.trial.timing import Timing
from fractalbench.reference.runtime.errors import InputError, RunError

FORMAT_VERSION = 1
KIND = "trial"


def require_place_for(path: Path) -> None:
    """Before the work, so that it is not lost. Only an earlier trial may be overwritten."""
    if not os.access(path.absolute().parent, os.W_OK):
        raise InputError(
            f"{path.absolute().parent} is not a folder that can be written. Save the trial elsewhere."
        )
    with suppress(files.UnreadableError):
        if not path.exists() or files.read_json(path, path.resolve()).get("kind") == KIND:
            return
    raise InputError(f"{path} exists and is no trial, so it is not overwritten. Name another file.")


@dataclass(frozen=True)
class LayoutTrial:
    """`system` has the layout. There is either a timing or a failure."""

    system: System
    timing: Timing | None = None
    failure: str | None = None
    out_of_memory: bool = False

    @property
    def name(self) -> str:
        return str(list(self.system.layout.shards))

    def as_json(self) -> dict[str, Any]:
        system = self.system
        return {
            "dc_num_shards": list(system.layout.shards),
            "replicas": system.layout.replicas,
            "local_batch_size": system.settings.local_batch_size,
            "global_batch_size": system.global_batch,
            "failure": self.failure,
            "out_of_memory": self.out_of_memory,
            **(asdict(self.timing) if self.timing else {"step_time_s": None, "epoch_time_s": None}),
        }


def _loss_difference(one: Timing, other: Timing) -> str | None:
    """Beyond what the audit allows for rounding."""
    tolerance = rules.table("tolerances").get(one.precision, rules.table("tolerances")["bf16"])
    for step, (loss, other_loss) in enumerate(
        zip(one.first_losses, other.first_losses, strict=False), start=1
    ):
        allowed = tolerance["first_loss" if step == 1 else "later_losses"]
        if abs(loss - other_loss) > allowed * abs(loss):
            return f"the loss of step {step} is {loss:.6g} and {other_loss:.6g}"
    return None


@dataclass(frozen=True)
class Trial:
    layouts: Sequence[LayoutTrial]
    """In the order in which they were tried."""
    is_one_rank: bool
    max_epoch_time_s: float | None

    @property
    def ranked(self) -> list[LayoutTrial]:
        """Those that failed come last."""
        timed = [(one.timing.epoch_time_s, place) for place, one in enumerate(self.layouts) if one.timing]
        failed = [one for one in self.layouts if one.timing is None]
        return [*(self.layouts[place] for _, place in sorted(timed)), *failed]

    @property
    def best(self) -> LayoutTrial:
        return self.ranked[0]

    def faults(self) -> Iterator[str]:
        """Every layout computes the same model, so those of one global batch must have the same losses."""
        first_of_batch: dict[int, tuple[str, Timing]] = {}
        for one in self.layouts:
            if one.timing:
                name, timing = first_of_batch.setdefault(one.system.global_batch, (one.name, one.timing))
                if difference := _loss_difference(timing, one.timing):
                    yield (
                        f"shards {name} and {one.name} must compute the same, but {difference}. That is a "
                        "fault of the machine: a device, a link or a library. Run `harness doctor`."
                    )

    @property
    def passes_gate(self) -> bool:
        timing = self.best.timing
        return self.max_epoch_time_s is None or bool(timing and timing.epoch_time_s <= self.max_epoch_time_s)

    @property
    def failures(self) -> list[str]:
        """Running out of memory is no failure of the trial, as long as another layout ran."""
        any_ran = self.best.timing is not None
        return [one.failure for one in self.layouts if one.failure and not (one.out_of_memory and any_ran)]

    def raise_failures(self) -> None:
        if self.failures:
            raise RunError("\n".join(self.failures))

    @property
    def passed(self) -> bool:
        return not self.failures and self.passes_gate and not any(self.faults())

    def as_json(self) -> dict[str, Any]:
        """The fastest layout's figures also stand at the top."""
        system = self.best.system
        gate = {"gate": "max-epoch-time", "limit": self.max_epoch_time_s, "passed": self.passes_gate}
        return {
            "format_version": FORMAT_VERSION,
            "kind": KIND,
            "passed": self.passed,
            "system": system.folder_name,
            "problem": system.problem.name,
            "implementation": system.implementation.name if system.implementation else "reference",
            "input": system.settings.input,
            "nodes": system.nodes,
            "ranks_per_node": system.ranks_per_node,
            "one_rank": self.is_one_rank,
            **self.best.as_json(),
            "gates": [] if self.max_epoch_time_s is None else [gate],
            "faults": list(self.faults()),
            "layouts": [one.as_json() for one in self.ranked],
        }
