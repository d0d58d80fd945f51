"""`harness init`: a commented system file, from this machine or from an MLPerf system description."""

import itertools
import json
import math
import re
import socket
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fractalbench import rules
from fractalbench.harness.commands import flags
from fractalbench.harness.config.settings import resolve
from fractalbench.harness.planning.runnable import parse_systems
from fractalbench.harness.results import description, files
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic, machine
from fractalbench.reference.runtime.errors import InputError

_TEMPLATE = """\
# Check this file with `harness validate` and `harness doctor`, then start it with `harness run`.
submitter: {submitter}
division: {division}  # closed | open
problem: {problem}  # {problems}

system:
  name: {name}
  nodes: {nodes}
  ranks_per_node: {ranks_per_node}  # one for each accelerator
  device: auto  # auto | cpu | cuda (ROCm too) | xpu
  # MLPerf's system description. What is left empty is measured where it can be.
  status: {status}  # onprem | cloud | preview | research
  accelerators_per_node: {accelerators}
{fields}

run:
  dc_num_shards: {shards}  # the ranks that share a sample; the rest are replicas
  dataset_dir: datasets  # must be visible from every node

launcher:
  kind: {launcher}  # local | mpi | slurm | custom
  # env: {{NCCL_DEBUG: WARN}}

container:
  runtime: none  # none | apptainer | docker | podman
  # image: fractalbench.sif
"""


def _measured() -> dict[str, Any]:
    import torch  # Slow to import, and the only judge of what can be trained on.

    from fractalbench.reference.runtime.device import bind_device, measure_accelerator

    device = bind_device("auto", 0)
    count = 0 if device.type == "cpu" else torch.get_device_module(device).device_count()
    known = {"submitter": "local", "system_name": socket.gethostname(), "accelerators_per_node": count}
    return known | machine.measure_host() | measure_accelerator(device)


def _imported(path: Path) -> dict[str, Any]:
    try:
        found = files.read_json(path, path.resolve())
    except files.UnreadableError as error:
        raise InputError(f"{path}: {error}. Name an MLPerf system description.") from error
    if "system_name" not in found:
        raise InputError(f"{path} has no system_name. Name an MLPerf system description.")
    if unknown := [key for key in found if key not in description.fields()]:
        console.warn(
            f"{path}: these fields have no place in a system file, and are left out: {', '.join(unknown)}"
        )
    return found


def _count(found: Mapping[str, Any], key: str, default: int) -> int:
    text = str(found.get(key) or "").strip()
    if text.lower() in ("", "n/a", "none", "-"):
        return default
    if not re.fullmatch(r"[0-9]{1,7}(\.0)?", text):
        raise InputError(f"{key} is {text!r}, which is not a count. Write a plain whole number there.")
    return int(float(text))


def _scalar(value: object) -> str:
    """JSON's strings and objects are YAML's too."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_scalar(key)}: {_scalar(str(text))}' for key, text in value.items())}}}"
    text = json.dumps("" if value is None else str(value), ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def _name(text: object) -> str:
    return _scalar(re.sub(r"[^\w.+-]+", "_", str(text or "")).strip("._")[:60] or "unnamed")


def _first_job(ranks: int) -> tuple[str, list[int]]:
    """The quickest problem for a few ranks; for many, a large one in the most cubic shards that fit."""
    if ranks <= rules.MAX_GLOBAL_BATCH:
        return "tiny", [1, 1, 1]
    problem = rules.problems()["xlarge" if ranks < 3000 else "full"]
    counts = range(1, resolve(problem, {}, 1).bottleneck_edge + 1)
    fitting = [s for s in itertools.combinations_with_replacement(counts, 3) if ranks % math.prod(s) == 0]
    best = min(fitting, key=lambda s: (abs(math.log(ranks / math.prod(s) / problem.global_batch)), sum(s)))
    return problem.name, list(best)


def _status(text: str) -> str:
    return next((word for word in ("cloud", "preview", "research") if word in text.lower()), "onprem")


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("file", type=flags.path, nargs="?", default=Path("system.yml"), metavar="FILE")
    command.add_argument(
        "--from", dest="source", type=flags.path, metavar="X.json", help="import an MLPerf system description"
    )


def main(arguments: Namespace) -> int:
    path: Path = arguments.file
    if path.exists():
        raise InputError(f"{path} exists, and is not overwritten. Name another file.")
    found = _imported(arguments.source) if arguments.source else _measured()
    nodes, accelerators = _count(found, "number_of_nodes", 1), _count(found, "accelerators_per_node", 0)
    problem, shards = _first_job(nodes * max(1, accelerators))
    text = _TEMPLATE.format(
        submitter=_name(found.get("submitter")),
        division="open" if str(found.get("division")).lower() == "open" else "closed",
        problem=problem,
        problems=" | ".join(rules.problems()),
        name=_name(found["system_name"]),
        nodes=nodes,
        ranks_per_node=max(1, accelerators),
        status=_status(str(found.get("status"))),
        accelerators=accelerators,
        fields="\n".join(f"  {key}: {_scalar(found.get(key))}" for key in description.declarable()),
        shards=shards,
        launcher="local" if nodes == 1 else "slurm",
    )
    atomic.write_bytes(path, text.encode())
    console.say(f"Wrote {path}.")
    try:
        parse_systems(text, str(path))
    except InputError as error:
        console.warn(f"it needs your attention:\n{error}")
    return 0
