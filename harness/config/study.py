"""The `study` section of a system file: one ordinary campaign for each of several sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fractalbench.harness.config.document import Document
from fractalbench.harness.config.settings import AUTO_SHARDS


@dataclass(frozen=True)
class StudySize:
    nodes: int
    ranks_per_node: int
    shards: tuple[int, ...]
    local_batch: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


def _shapes(document: Document) -> Iterator[tuple[int, int]]:
    """Nodes, and ranks on each. A count of ranks fills as few nodes as it can."""
    study = document.values["study"]
    per_node = document.values.get("system", {}).get("ranks_per_node")
    for nodes in study.get("nodes", ()):
        yield nodes, per_node or 1
    for ranks in study.get("ranks", ()):
        if per_node is None or ranks <= per_node:
            yield 1, ranks
        elif ranks % per_node == 0:
            yield ranks // per_node, per_node
        else:
            message = (
                f"{ranks} ranks do not fill nodes of {per_node}. Use a multiple of system.ranks_per_node."
            )
            document.refuse(("study", "ranks"), message)


def read_sizes(
    document: Document, shards: tuple[int, ...], local_batch: int | None, reference_batch: int
) -> list[StudySize]:
    """Smallest first; that one sets the batch that the others keep. Nothing if the section has faults.

    With AUTO_SHARDS, each size's layout is a placeholder for the planning to replace.
    """
    study = document.values.get("study", {})
    if any(key[:1] == ("study",) for key in document.faulty):
        return []
    if ("nodes" in study) == ("ranks" in study):
        document.refuse(("study",), "give its sizes either as `nodes:` or as `ranks:`.")
        return []
    unit = "nodes" if "nodes" in study else "ranks"
    counts = study[unit]
    shapes = list(_shapes(document))
    layouts = [(*given, 1, 1, 1)[:3] for given in study.get("dc_num_shards", [shards] * len(counts))]
    if len(layouts) != len(counts):
        document.refuse(("study", "dc_num_shards"), f"there are {len(counts)} sizes. Give shards for each.")
    if not len(layouts) == len(shapes) == len(counts):
        return []

    sizes: list[StudySize] = []
    global_batch = 0
    for (nodes, per_node), layout in sorted(zip(shapes, layouts, strict=True)):
        replicas = max(1, nodes * per_node // math.prod(layout))
        local_batch = local_batch or math.ceil(reference_batch / replicas)
        global_batch = global_batch or local_batch * replicas
        if study["scaling"] == "weak" or shards == AUTO_SHARDS:
            sizes.append(StudySize(nodes, per_node, layout, local_batch))
        elif global_batch % replicas == 0:
            sizes.append(StudySize(nodes, per_node, layout, global_batch // replicas))
        else:
            document.refuse(
                ("study", unit),
                f"the {replicas} replicas of {nodes * per_node} ranks cannot share the global batch of "
                f"{global_batch}. Give that size more shards, or raise run.local_batch_size.",
            )
    return sizes
