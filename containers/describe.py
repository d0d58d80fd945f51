"""Prints the identity of the image that is being built, after checking its PyTorch build."""

import hashlib
import json
import subprocess
import sys
from importlib import metadata

import torch

from fractalbench.reference.provenance import reference_digest

build = (
    "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "xpu" if torch.version.xpu else "cpu"
)
if sys.argv[1] not in ("any", build):
    sys.exit(f"TORCH is {sys.argv[1]}, but pip found a {build} build. Set TORCH_INDEX to that build's index.")

packages = sorted(f"{package.name}=={package.version}" for package in metadata.distributions())
system = subprocess.run(["dpkg-query", "--show"], capture_output=True, text=True, check=True).stdout
contents = hashlib.sha256("\n".join([reference_digest(), *packages, system]).encode()).hexdigest()
print(json.dumps({"version": metadata.version("fractalbench"), "torch_build": build, "contents": contents}))
