"""What code is running."""

import hashlib
import json
import platform
import sys
from importlib import metadata
from pathlib import Path

_PACKAGES = ("fractalbench", "torch", "numpy", "numba", "mlperf-logging")


def reference_digest(root: Path = Path(__file__).parent) -> str:
    """SHA-256 over the names and contents of the reference's modules, with line ends normalised."""
    names = (path.relative_to(root) for path in root.rglob("*.py"))
    # What cannot be imported, such as an editor's backup, is not part of the reference.
    modules = [name for name in names if all(part.isidentifier() for part in name.with_suffix("").parts)]
    digest = hashlib.sha256()
    for name in sorted(module.as_posix() for module in modules):
        source = (root / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{hashlib.sha256(source).hexdigest()}  {name}\n".encode())
    return digest.hexdigest()


def image_build() -> dict[str, str] | None:
    """What the build of fractalbench's container image wrote about itself, if this is inside one."""
    path = Path(sys.prefix, "image.json")
    return dict(json.loads(path.read_bytes())) if path.exists() else None


def software_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES}


if __name__ == "__main__":
    print(reference_digest())
