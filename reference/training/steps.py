"""Training steps, one after another, with nothing between them that waits for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.stop import StopRequest
from fractalbench.reference.training.schedule import GlobalBatch
from fractalbench.reference.training.worker import Worker


@dataclass(frozen=True)
class Steps:
    """Each list has an entry for each step that was taken."""

    losses: list[float] = field(default_factory=list)
    dice: list[float] = field(default_factory=list)
    """The soft Dice, summed over the step's samples."""
    seconds: list[float] = field(default_factory=list)
    """On the slowest rank."""
    spans: Mapping[str, list[float]] = field(default_factory=dict)
    """This rank's own seconds, by the name of the span."""
    stopping: bool = False
    """Whether the ranks agreed to stop."""


def take_steps(
    worker: Worker,
    plan: Sequence[GlobalBatch],
    learning_rate: float,
    progress: Progress,
    stage: str,
    stop: StopRequest | None = None,
    then: Sequence[GlobalBatch] = (),
    done: int = 0,
) -> Steps:
    """One for each batch of the plan after the first `done`. The loader reads ahead into `then`."""
    if done == len(plan):
        return Steps()
    mesh = worker.mesh
    batches = worker.loader.batches(plan[done:], then)
    shares = []
    stopping = False
    mesh.stopwatch.take()  # Spans from before these steps do not count.
    while done < len(plan) and not stopping:
        with mesh.stopwatch.span("step"):
            with mesh.stopwatch.span("input"):
                batch = next(batches)
            shares.append(worker.trainer.step(batch, learning_rate, stop))
        # Only now, since without a warm-up the first step is the one that compiles.
        mesh.watchdog.start_up_is_over()
        mesh.watchdog.step()
        stopping = worker.trainer.stop_is_agreed()
        done += 1
        progress.advance(stage, done, len(plan))

    spans = mesh.stopwatch.take()
    seconds = mesh.max(torch.tensor(spans["step"], device=mesh.device)).tolist()
    losses, dice = mesh.sum(torch.stack(shares, dim=1).double()).tolist()
    return Steps(losses, dice, seconds, spans, stopping)
