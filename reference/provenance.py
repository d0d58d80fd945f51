"""What code is running."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_PACKAGES = ("fractalbench", "torch", "numpy", "numba", "mlperf-logging")


def tree_digest(files: Iterable[tuple[str, bytes]]) -> str:
    """Of files given as a relative name and a content, in any order and with either kind of line end.

    It is the SHA-256 of a listing like that of `sha256sum`, sorted by name.
    """
    lines = {}
    for name, content in files:
        checksum = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
        lines[os.fsencode(name)] = os.fsencode(f"{checksum}  {name}\n")
    return hashlib.sha256(b"".join(lines[name] for name in sorted(lines))).hexdigest()


def reference_digest(root: Path = Path(__file__).parent) -> str:
    """The tree digest of the reference's modules."""
    names = (path.relative_to(root) for path in root.rglob("*.py"))
    # What cannot be imported, such as an editor's backup, is not part of the reference.
    modules = [name for name in names if all(part.isidentifier() for part in name.with_suffix("").parts)]
    return tree_digest((name.as_posix(), (root / name).read_bytes()) for name in modules)


def image_build() -> dict[str, str] | None:
    """What the build of fractalbench's container image wrote about itself, if this is inside one."""
    path = Path(sys.prefix, "image.json")
    return dict(json.loads(path.read_bytes())) if path.exists() else None


def software_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES}


if __name__ == "__main__":
    print(reference_digest())
