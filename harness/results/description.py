"""MLPerf's system description: what the submitter declares, against what the runs logged."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fractalbench import rules
from fractalbench.harness.results import hardware
from fractalbench.harness.results.capacity import capacity_bytes
from fractalbench.harness.results.values import RunValues
from fractalbench.harness.terminal.text import quoted

_FROM_LOGS = ("submitter", "division", "status", "system_name", "number_of_nodes", "accelerators_per_node")
# How system descriptions say that a field does not apply.
_NOTHING = re.compile(r"\W*(n/?a|none|no\b.*|not\b.*|0+( ?[gm]i?b)?)?\W*", re.IGNORECASE)
_FRAMEWORKS = {
    "PyTorch": r"(py|lib)?torch",
    "JAX": r"jax|flax|maxtext",
    "TensorFlow": r"tensorflow",
    "MXNet": r"mxnet",
    "PaddlePaddle": r"paddle",
    "MindSpore": r"mindspore",
}
_OPERATING_SYSTEMS = {
    "Debian": r"debian",
    "Ubuntu": r"ubuntu|dgx os",
    "Red Hat": r"red ?hat|rhel|centos|rocky|alma|toss|oracle",
    "SUSE": r"(open)?suse|sles|cray",
    "macOS": r"mac ?os|darwin",
    "Windows": r"windows",
}


def declarable() -> list[str]:
    """The fields that pass from a system file's `system` section as they are."""
    members = rules.schema("system")["properties"]["system"]["properties"]
    free_text = [key for key, member in members.items() if member.get("x-group") == "mlperf"]
    return [*hardware.CAPACITIES, *free_text]


def fields() -> list[str]:
    return [*_FROM_LOGS, *declarable()]


def names_nothing(claim: str) -> bool:
    """Whether a field is empty, or says something like `N/A`, `none` or `not applicable`."""
    return bool(_NOTHING.fullmatch(claim[:100]))


def declares_accelerators(declared: Mapping[str, Any]) -> bool:
    """Of a `system` section: by their count if that is given, and otherwise by their model or memory."""
    if "accelerators_per_node" in declared:
        return bool(declared["accelerators_per_node"])
    has_model = not names_nothing(declared.get(hardware.ACCELERATOR, ""))
    return has_model or bool(capacity_bytes(declared.get("accelerator_memory_capacity", "")))


def logged_fields(stated: RunValues) -> dict[str, str]:
    # Instances of a throughput result may share a node.
    accelerators = stated.accelerators_per_node
    if stated.throughput and accelerators:
        accelerators = stated.ranks_in_all // stated.nodes_in_all
    return {
        "submitter": stated.submission_org,
        "division": stated.submission_division,
        "status": stated.submission_status,
        "system_name": stated.submission_platform,
        "number_of_nodes": str(stated.nodes_in_all),
        "accelerators_per_node": str(accelerators),
    }


def contradictions(declared: Mapping[str, Any], measured: Mapping[str, str]) -> dict[str, str]:
    """A message for each field of the hardware that a node's measurement refutes."""
    machine = hardware.trusted(measured)
    return {
        field: f"{field} is declared as {quoted(declared[field])}, but was measured as {quoted(found)}"
        for field in hardware.FIELDS
        if field in declared
        and (found := machine.get(field))
        and not hardware.agrees(field, str(declared[field]), machine)
    }


def _unused_accelerators(declared: Mapping[str, Any], device: str) -> Iterator[tuple[str, str]]:
    for field in (hardware.ACCELERATOR, "accelerator_memory_capacity"):
        claim = str(declared.get(field) or "")
        if device == "cpu":
            is_refuted = not names_nothing(claim)
        else:
            is_refuted = field == hardware.ACCELERATOR and not hardware.agrees(field, claim, {field: device})
        if is_refuted:
            yield field, f"{field} is declared as {quoted(claim)}, but the device of the runs was {device}"


def refuted(declared: Mapping[str, Any], stated: RunValues) -> dict[str, str]:
    """A message for each field that a run's log refutes."""
    messages = dict(_unused_accelerators(declared, stated.settings.device))
    messages |= contradictions(declared, stated.machine)
    claim = str(declared.get("framework", ""))
    used = hardware.named(_FRAMEWORKS, " ".join(stated.software))
    if not hardware.can_overlap(hardware.named(_FRAMEWORKS, claim), used):
        messages["framework"] = (
            f"framework is declared as {quoted(claim)}, but the runs used {' and '.join(sorted(used))}"
        )
    return messages


def refuted_by_any(declared: Mapping[str, Any], runs: Iterable[RunValues]) -> dict[str, str]:
    # Thousands of instances have few kinds of node.
    kinds = {repr((stated.machine, stated.software, stated.settings.device)): stated for stated in runs}
    return {field: text for stated in kinds.values() for field, text in refuted(declared, stated).items()}


def _declared_versions(declared: Mapping[str, Any]) -> dict[str, str]:
    stack = declared.get("other_software_stack")
    versions = {name.lower(): str(text) for name, text in stack.items()} if isinstance(stack, dict) else {}
    # One digit first, since NVIDIA's "PyTorch 24.04" is the date of an image.
    if match := re.search(r"torch\W{0,3}v?(\d\.[\d.]+)", str(declared.get("framework", "")), re.IGNORECASE):
        versions["torch"] = match[1]
    return versions


def _same_version(first: str, second: str) -> bool:
    """As far as both go, so that 2.13 is 2.13.0+cpu."""
    parts = [re.findall(r"\d+", text)[:3] for text in (first, second)]
    return all(ours == theirs for ours, theirs in zip(*parts, strict=False))


def doubts(declared: Mapping[str, Any], stated: RunValues) -> Iterator[str]:
    """Differences that can be honest: the results of one system share a description across upgrades."""
    for package, version in _declared_versions(declared).items():
        if package in stated.software and not _same_version(version, str(stated.software[package])):
            used = quoted(stated.software[package])
            yield f"the version of {quoted(package)} is declared as {quoted(version)}, and is {used} in a log"
    claim = str(declared.get("operating_system", ""))
    found = stated.machine.get("operating_system", "")
    names = [hardware.named(_OPERATING_SYSTEMS, text) for text in (claim, found)]
    # In a container the ranks see the image's system.
    if not stated.container and not hardware.can_overlap(*names):
        yield f"operating_system is declared as {quoted(claim)}, but was measured as {quoted(found)}"


def without_refuted(declared: Mapping[str, Any], stated: RunValues) -> dict[str, Any]:
    """A system file's `system` section, fit to be published beside this run."""
    wrong = refuted(declared, stated)
    return {key: value for key, value in declared.items() if key not in wrong}


def describe(declared: Mapping[str, Any], stated: RunValues) -> dict[str, Any]:
    """From a system file's `system` section and a log. A measurement replaces a claim that it refutes."""
    claims = without_refuted(declared, stated)
    framework = f"PyTorch {stated.software['torch']}" if "torch" in stated.software else ""
    measured = {"framework": framework, "other_software_stack": stated.software}
    measured |= hardware.trusted(stated.machine)
    return logged_fields(stated) | {key: claims.get(key) or measured.get(key, "") for key in declarable()}
