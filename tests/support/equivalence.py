"""How far a trainer is from the oracle. As a program, it is one rank that measures several layouts."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

from fractalbench.reference.manifest import Manifest
from fractalbench.reference.parallel import launch_order
from fractalbench.reference.parallel.gradients import GradientSum
from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.runtime import device as devices
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import identify
from fractalbench.reference.training import schedule
from fractalbench.reference.training.worker import open_mesh
from support import product, workload
from support.oracle import Oracle


def _distance(found, expected):
    """Infinite for NaN, which would otherwise vanish from a maximum."""
    found, expected = found.detach().cpu().double(), expected.detach()
    return ((found - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()


def errors(job, mesh, precision):
    """The largest relative error of each kind, over one epoch and a validation."""
    manifest = Manifest.read(job.data)
    rate = job.settings.starting_learning_rate
    plan = schedule.global_batches(manifest.training, job.global_batch_size)
    box = mesh.layout.box(mesh.rank, job.settings.edge, job.settings.bottleneck_edge)
    devices.configure_kernels(job.settings, precision, mesh.device)
    found = {"outputs": [0.0], "losses": [], "gradients": [], "first_gradient": [], "weights": []}
    with workload.trainer_for(job, mesh, precision) as (trainer, loader):
        oracle = Oracle(job, trainer.model.state_dict())
        named = dict(trainer.model.named_parameters())
        outputs = []
        trainer.model.register_forward_hook(lambda _, inputs, logits: outputs.append(logits))
        if precision == "fp16":
            trainer.scaler = torch.amp.GradScaler(mesh.device.type, init_scale=256)
        for batch in loader.batches(plan):
            loss = mesh.sum(trainer.step(batch, rate))[0].item()
            if batch.samples:
                expected = oracle.forward(batch.samples)[0][(..., *(slice(r.start, r.stop) for r in box))]
                found["outputs"].append(_distance(outputs.pop(), expected))
            found["losses"].append(abs(loss / oracle.step(batch.global_samples) - 1))
            pairs = [(named[name].grad, tensor.grad) for name, tensor in oracle.tensors.items()]
            found["gradients"] += [_distance(*pair) for pair in pairs]
            if not found["first_gradient"]:
                whole = (torch.cat([pair[side].flatten() for pair in pairs]) for side in (0, 1))
                found["first_gradient"].append(_distance(*whole))
        found["weights"] = [_distance(named[name], tensor) for name, tensor in oracle.tensors.items()]
        validation = trainer.validate(
            loader.batches(schedule.global_batches(manifest.validation, job.global_batch_size))
        )
        _, loss, dice = oracle.forward(manifest.validation)
        found |= {
            "validation": [abs(validation.loss / loss.item() - 1)],
            "dice": [abs(validation.dice - dice)],
        }
        found["uncounted_steps"] = [len(plan) - trainer.steps_taken]
    return {name: torch.tensor(values, dtype=torch.float64).max().item() for name, values in found.items()}


def assert_exact(found):
    assert all(error < 1e-9 for error in found.values()), found


def assert_close(found, precision):
    """Within what the precision's rounding explains. A missing halo or a norm per shard gives 0.3 or more."""
    loss, gradient = {"fp32": (1e-3, 1e-3), "tf32": (0.01, 0.08), "fp16": (0.01, 0.08), "bf16": (0.03, 0.2)}[
        precision
    ]
    assert found["losses"] < loss, found
    assert found["first_gradient"] < gradient, found
    assert found["uncounted_steps"] == 0


def measure_on_ranks(folder, datasets, ranks, cases, env=lambda rank: {}):
    """For each case, which is some settings, every rank's errors."""
    for form in ("dense", "sparse"):
        workload.with_data(workload.make_job(folder, datasets, input=form, **workload.FEW))
    words = ("-m", "support.equivalence", folder, datasets, json.dumps(cases))
    product.run_ranks(sys.executable, *words, ranks=ranks, cwd=product.ROOT / "tests", env=env)
    return json.loads((folder / "errors.json").read_text())


def _as_on_accelerators():
    """The choices that GPU shards make under an NCCL that cannot order its communicators."""
    stack = ExitStack()
    stack.enter_context(mock.patch("fractalbench.reference.parallel.mesh.DIRECT_SUM_SHARDS", 0))
    stack.enter_context(mock.patch("fractalbench.reference.model.kernels._MIN_CHANNELS", float("inf")))
    stack.enter_context(mock.patch.object(launch_order, "allows_overlap", return_value=False))
    return stack


def _main(folder, datasets, cases):
    ranks = int(os.environ["WORLD_SIZE"])
    rank = identify(os.environ, ranks, ranks)
    found = {}
    torch.set_num_threads(1)
    # Several buckets, as a real network has.
    GradientSum.__init__.__defaults__ = (1 << 15,)
    device = next(iter(cases.values())).get("device", "cpu")
    first = workload.make_job(folder, datasets, ranks=ranks, device=device, **workload.FEW)
    with open_mesh(first, rank, workload.idle_watchdog(), Progress(None)) as whole:
        for name, changes in cases.items():
            precision = changes.pop("precision", "fp64")
            with _as_on_accelerators() if changes.pop("as_on_accelerators", False) else ExitStack():
                job = workload.make_job(folder, datasets, ranks=ranks, **workload.FEW, **changes)
                mesh = Mesh(job.layout, rank.index, whole.device, whole.watchdog)
                found[name] = mesh.gather_object(errors(job, mesh, precision))
    if rank.index == 0:
        (folder / "errors.json").write_text(json.dumps(found))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
