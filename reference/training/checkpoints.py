"""The last and the best checkpoint: safetensors files, so loading one executes nothing."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fractalbench.reference.parallel.mesh import Mesh
from fractalbench.reference.runtime import atomic, cores
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.training.state import RunState, require_same
from fractalbench.reference.training.trainer import Trainer

FORMAT_VERSION = 1
LAST = "last.safetensors"
BEST = "best.safetensors"


def _checksum(tensors: Mapping[str, Tensor], header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().reshape(-1).data)
    return digest.hexdigest()


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Raises ValueError if the file is corrupt."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if _checksum(tensors, metadata["header"]) != metadata["sha256"]:
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(error) from error
    header = json.loads(metadata["header"])
    if header["format_version"] != FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {header['format_version']}. Use the release that wrote it."
        )
    return header, tensors


class Checkpoints:
    """Every rank makes the same calls. Rank 0 alone touches the files, as all ranks hold the same weights."""

    def __init__(
        self, folder: Path, identity: dict[str, Any], trainer: Trainer, mesh: Mesh, background: bool
    ):
        self._folder = folder
        self._identity = identity
        self._trainer = trainer
        self._mesh = mesh
        self._background = background
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint", initializer=cores.unpin)
        self._writing: Future[None] | None = None

    def require_none(self) -> None:
        if self._mesh.rank == 0 and any((self._folder / name).exists() for name in (LAST, BEST)):
            raise RunError(
                f"{self._folder} holds checkpoints, but the run's log is gone or belongs to no started run. "
                "Restore the log, or move the checkpoints away."
            )

    def save(self, state: RunState, *, is_best: bool) -> None:
        if self._mesh.rank != 0:
            return
        self.wait()
        state.scaler = self._trainer.scaler.state_dict()
        header = json.dumps(
            {"format_version": FORMAT_VERSION, "identity": self._identity, "state": asdict(state)}
        )
        snapshot = {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in self._trainer.tensors().items()
        }
        self._writing = self._writer.submit(self._write, snapshot, header, is_best)
        if not self._background:
            self.wait()

    def _write(self, tensors: dict[str, Tensor], header: str, is_best: bool) -> None:
        content = safetensors.torch.save(tensors, {"header": header, "sha256": _checksum(tensors, header)})
        self._folder.mkdir(parents=True, exist_ok=True)
        atomic.remove_abandoned(self._folder)
        # The best first, so that the last never records a best that was not written.
        for name in (BEST, LAST) if is_best else (LAST,):
            atomic.write_bytes(self._folder / name, content)

    def wait(self, *, block: bool = True) -> None:
        """Raises what a save in the background raised."""
        if self._writing and (block or self._writing.done()):
            writing = self._writing
            self._writing = None
            writing.result()

    def restore(self, progress: Progress) -> RunState | None:
        header, tensors = self._read_newest(progress) if self._mesh.rank == 0 else (None, {})
        shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        # These grow with the number of ranks, and only rank 0 needs them.
        rank_times = header["state"].pop("rank_times") if header else []
        header, shapes = self._mesh.broadcast_object((header, shapes))
        if header is None:
            return None
        require_same(header["identity"], self._identity, f"the checkpoint in {self._folder}")
        for name, (shape, dtype) in shapes.items():
            mine = tensors[name] if name in tensors else torch.empty(shape, dtype=dtype)
            tensors[name] = self._mesh.broadcast(mine.to(self._mesh.device)).cpu()
        self._trainer.restore(tensors)
        state = RunState.from_json(header["state"] | {"rank_times": rank_times})
        self._trainer.scaler.load_state_dict(state.scaler)
        return state

    def _read_newest(self, progress: Progress) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
        for path in (self._folder / LAST, self._folder / BEST):
            if path.exists():
                try:
                    return read(path)
                except ValueError as error:
                    aside = path.with_name(f"{path.name}.corrupt-{time.time_ns()}")
                    os.replace(path, aside)
                    progress.note(f"{path} is corrupt ({error}); moved to {aside.name}")
        return None, {}
