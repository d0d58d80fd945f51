"""Where the jobs of a command keep their files, if the command has no folder of its own."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def writable(preferred: Path, otherwise: Path) -> Path:
    """`preferred`, unless it can neither be written nor made. Every rank comes to the same answer."""
    preferred = preferred.absolute()
    existing = next(folder for folder in (preferred, *preferred.parents) if folder.exists())
    return preferred if os.access(existing, os.W_OK) else otherwise.absolute()


@contextmanager
def scratch_folder(name: str, parent: Path) -> Iterator[Path]:
    """A new hidden folder. After an error it stays, since the message points to the output in it."""
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f".{name}-", dir=parent))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)
