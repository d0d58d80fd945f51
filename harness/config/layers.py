"""Settings for unscored work: a problem, then `-c` files, then flags. A list for a scalar is a sweep."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fractalbench import rules
from fractalbench.harness.config import scalars, settings, source
from fractalbench.harness.config.document import Document
from fractalbench.harness.config.faults import Fault, refusal
from fractalbench.harness.config.settings import Given
from fractalbench.reference.runtime.errors import InputError

MAX_SWEEP = 1000
FLAGS = "command line"
_NO_LINE = yaml.Mark(FLAGS, 0, -1, 0, None, 0)

Layer = tuple[str, yaml.Node | None]
Choice = dict[str, Given]


@dataclass(frozen=True)
class Request:
    problem: str | None
    choices: list[Choice]
    """One for each point of the sweep."""
    notes: list[str]


def _text(text: str) -> yaml.Node:
    return yaml.ScalarNode("tag:yaml.org,2002:str", text, _NO_LINE, _NO_LINE, style='"')


def flag_layer(flags: Mapping[str, Sequence[str]]) -> Layer:
    """From the words that followed each setting's flag."""
    pairs = []
    for key, words in flags.items():
        items = [_text(word) for word in words or ["true"]]
        pairs.append((_text(key), items[0] if len(items) == 1 else yaml.SequenceNode("", items)))
    return FLAGS, yaml.MappingNode("", pairs, _NO_LINE, _NO_LINE)


def file_layer(path: Path) -> Layer:
    return str(path), source.parse(source.read_text(path), str(path))


def _alternatives(root: yaml.Node | None) -> list[yaml.Node | None]:
    """The layer once for each combination of its lists."""
    if not isinstance(root, yaml.MappingNode):
        return [root]
    members = rules.schema("run")["properties"]
    axes = []
    for key, value in root.value:
        member = members.get(key.value) if isinstance(key, yaml.ScalarNode) else None
        is_scalar_setting = member is not None and "array" not in scalars.types(member)
        sweeps = is_scalar_setting and isinstance(value, yaml.SequenceNode) and value.value
        axes.append([(key, item) for item in (value.value if sweeps else [value])])
    _require_small(math.prod(map(len, axes)))
    return [yaml.MappingNode("", list(pairs), root.start_mark) for pairs in itertools.product(*axes)]


def _require_small(runs: int) -> None:
    if runs > MAX_SWEEP:
        raise InputError(f"the sweep has more than {MAX_SWEEP} runs. Shorten its lists.")


def values(choice: Mapping[str, Given]) -> dict[str, Any]:
    return {key: given.value for key, given in choice.items()}


def read_layers(layers: Sequence[Layer], *, strict: bool = True) -> tuple[list[Choice], list[str]]:
    """The distinct choices, and notes for the user."""
    choices: list[Choice] = [{}]
    faults: list[Fault] = []
    notes: list[str] = []
    for name, root in layers:
        documents = [Document(name, node, rules.schema("run"), strict=strict) for node in _alternatives(root)]
        given = [settings.given_settings(document, ()) for document in documents]
        faults += [fault for document in documents for fault in document.faults]
        notes += [*map(str, documents[0].warnings), *settings.inert_notes(documents[0], ())]
        _require_small(len(choices) * len(given))
        merged = (earlier | later for earlier in choices for later in given)
        choices = list({repr(sorted(values(choice).items())): choice for choice in merged}.values())
    faults += [fault for choice in choices for fault in settings.place_shards(choice)]
    if faults:
        raise refusal(faults)
    return choices, notes


def base_problem(name: str | None, choice: Choice) -> rules.Problem:
    """Settings that give their own size, as ScaFFold's do, expect its network, which is medium's."""
    return rules.problems()[name or ("medium" if "problem_scale" in choice else "tiny")]
