"""MLPerf's system description: what the submitter declares, and what the ranks measured."""

import re
from collections.abc import Mapping
from typing import Any

from fractalbench import rules
from fractalbench.harness.terminal.text import quoted

_FROM_LOGS = {
    "submitter": "submission_org",
    "division": "submission_division",
    "status": "submission_status",
    "system_name": "submission_platform",
    "number_of_nodes": "number_of_nodes",
    "accelerators_per_node": "accelerators_per_node",
}
_COUNTS = ("host_processors_per_node", "host_processor_core_count")
_CAPACITIES = ("host_memory_capacity", "accelerator_memory_capacity")
_MODELS = ("host_processor_model_name", "accelerator_model_name")
# Firmware and error correction keep part of the memory that was bought.
_USABLE_MEMORY = 0.85


def capacity_bytes(text: str) -> int | None:
    """Of a memory written as vendors do, such as `256 GB DDR4` or `8x 64GB`, where a GB is 2^30 bytes."""
    match = re.match(r"\s*(?:(\d{1,4})\s*x\s*)?(\d{1,9}(?:\.\d+)?)\s*([MGT])i?B?\b", text, re.IGNORECASE)
    if not match:
        return None
    return int(int(match[1] or 1) * float(match[2]) * (1 << {"M": 20, "G": 30, "T": 40}[match[3].upper()]))


def declarable() -> list[str]:
    """The fields that pass from a system file's `system` section as they are."""
    members = rules.schema("system")["properties"]["system"]["properties"]
    return [*_CAPACITIES, *(key for key, member in members.items() if member.get("x-group") == "mlperf")]


def fields() -> list[str]:
    return [*_FROM_LOGS, *declarable()]


def logged_fields(values: Mapping[str, Any]) -> dict[str, str]:
    return {field: str(values[key]) for field, key in _FROM_LOGS.items()}


def _agrees(key: str, declared: str, measured: str) -> bool:
    """What cannot be compared agrees."""
    if key in _COUNTS:
        return not declared.strip().isdecimal() or declared.strip() == measured
    if key in _CAPACITIES:
        stated, found = capacity_bytes(declared), capacity_bytes(measured)
        return not stated or not found or _USABLE_MEMORY * stated <= found <= stated / _USABLE_MEMORY
    # Models are spelt in many ways, but a model's number is the same in all.
    numbers = [set(re.findall(r"\d{3,}", text)) for text in (declared, measured)]
    return not all(numbers) or bool(numbers[0] & numbers[1])


def contradictions(declared: Mapping[str, Any], measured: Mapping[str, str]) -> dict[str, str]:
    """A message for each field."""
    return {
        key: f"{key} is declared as {quoted(declared[key])}, but was measured as {quoted(measured[key])}"
        for key in (*_COUNTS, *_CAPACITIES, *_MODELS)
        if key in declared and key in measured and not _agrees(key, str(declared[key]), measured[key])
    }


def describe(declared: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """From a system file's `system` section and a log. A measurement replaces a claim that it contradicts."""
    software, wrong = values["software"], contradictions(declared, values.get("machine", {}))
    framework = f"PyTorch {software['torch']}" if "torch" in software else ""
    measured = {"framework": framework, "other_software_stack": software} | values.get("machine", {})
    return logged_fields(values) | {
        key: (key not in wrong and declared.get(key)) or measured.get(key, "") for key in declarable()
    }
