"""A training step against the plain-PyTorch example, and MONAI's U-Net and loss at the same widths."""

import runpy
from contextlib import ExitStack
from dataclasses import asdict

import torch

from benchmarks.timing import medians, row
from fractalbench.reference.model.objective import class_weights
from fractalbench.reference.runtime import device as devices
from support import product, workload

EXAMPLE = runpy.run_path(str(product.ROOT / "docs/examples/plain_pytorch/train.py"))


def _monai(settings, weights):
    from monai.losses import DiceCELoss
    from monai.networks.nets import DynUNet

    widths = [settings.unet_base_width << level for level in range(settings.levels + 1)]
    halvings, norm = [2] * settings.levels, ("group", {"num_groups": settings.group_norm_groups})
    model = DynUNet(
        3, 3, settings.classes, [3] * len(widths), [1, *halvings], halvings, widths, None, norm, "relu"
    )
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    loss.cross_entropy.weight = weights
    return model, lambda logits, masks: loss(logits, masks[:, None])


def _plain(settings, weights):
    return EXAMPLE["UNet"](asdict(settings)), lambda logits, masks: EXAMPLE["loss_of"](logits, masks, weights)


def _baseline(make, job, batch, weights, compiled):
    device = batch.images.device
    model, loss_of = make(job.settings, weights)
    optimizer = torch.optim.Adam(model.to(device).parameters(), job.settings.starting_learning_rate)
    images, masks = batch.images.contiguous(), batch.masks.long()

    def forward():
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            logits = model(images)
        return loss_of(logits.float(), masks)

    forward = torch.compile(forward) if compiled else forward

    def step():
        optimizer.zero_grad()
        forward().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    return step


def step_times(job, device, rivals, steps, rounds):
    """Seconds a step for each of the rivals: "reference", "plain" or "MONAI", perhaps with ", compiled"."""
    mesh = workload.lone_mesh(device)
    precision = devices.choose_precision("auto", mesh.device)
    devices.configure_kernels(job.settings, precision, mesh.device)
    with ExitStack() as stack:

        def prepare(name):
            kind, _, compiled = name.partition(", ")
            own = workload.changed(job, torch_compile=bool(compiled) and kind == "reference")
            trainer, loader = stack.enter_context(workload.trainer_for(own, mesh, precision))
            (batch,) = loader.batches([range(job.global_batch_size)])
            if kind == "reference":
                return lambda: trainer.step(batch, job.settings.starting_learning_rate)
            weights = torch.tensor(class_weights(loader._manifest), device=device)
            return _baseline({"plain": _plain, "MONAI": _monai}[kind], job, batch, weights, compiled)

        def repeated(step):
            def work():
                for _ in range(steps):
                    step()
                mesh.barrier()
                mesh.stopwatch.take()

            return work

        seconds = medians({name: repeated(prepare(name)) for name in rivals}, rounds)
    return {name: total / steps for name, total in seconds.items()}


def main(folder):
    for problem, batch, target in (("tiny", 1, 2.5), ("small", 1, 2.5), ("tiny", 4, 1.3), ("small", 2, 1.3)):
        job = workload.with_data(workload.make_job(folder, folder, problem, local_batch_size=batch))
        ours, plain, monai = step_times(
            job, "cpu", ("reference", "plain", "MONAI"), steps=3, rounds=9
        ).values()
        measured = f"{1000 * ours:.0f} ms: {plain / ours:.2f}x plain PyTorch, {monai / ours:.2f}x MONAI"
        row(f"CPU step, {problem}, batch {batch}", measured, f"{target}x")
