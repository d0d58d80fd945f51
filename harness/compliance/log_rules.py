"""The rules that one log can break. Each is a function that yields its findings."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fractalbench import rules
from fractalbench.harness.config.division import fixed_settings
from fractalbench.harness.config.settings import resolve
from fractalbench.harness.results.files import is_number
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.run import Run
from fractalbench.harness.terminal.text import quoted
from fractalbench.reference.manifest import DENSE_VOXEL_BYTES
from fractalbench.reference.settings import Settings
from fractalbench.reference.training.storage import RAM_DISKS

MAX_INITIALISATION_MS = 30 * 60 * 1000
# File systems report allocation late and in their own units.
_LEAST_ALLOCATED = 0.9
_SEGMENT_LAYOUT = ("number_of_nodes", "number_of_ranks", "dc_num_shards", "local_batch_size", "device")

Rule = Callable[[Run], Iterator[Finding]]
_ANY_LOG: list[Rule] = []
_COMPLETE_LOG: list[Rule] = []


def _rule(registry: list[Rule]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        registry.append(function)
        return function

    return register


def check_run(run: Run) -> list[Finding]:
    active = _ANY_LOG + _COMPLETE_LOG if run.is_complete else _ANY_LOG
    return [*run.findings, *(finding for rule in active for finding in rule(run))]


def broken_storage_rules(runs: Sequence[Run]) -> list[str]:
    """Those that a machine may be unable to keep. The result then has a score, but is not fit to submit."""
    checks = (
        caches_were_cleared_before_each_segment,
        closed_data_come_from_durable_storage,
    )
    return sorted({finding.rule for run in runs for check in checks for finding in check(run)})


def _reference(run: Run) -> Settings:
    return resolve(run.problem, {}, ranks=1)


@_rule(_ANY_LOG)
def initialisation_is_short_and_comes_first(run: Run) -> Iterator[Finding]:
    starts, stops = run.log.all("init_start"), run.log.all("init_stop")
    if not starts or not stops:
        yield run.finding("TIME-2", None, f"there is no {'init_stop' if starts else 'init_start'}")
    elif run.timeline.segments:
        clock, first = run.timeline.segments[0].start, min(record.time_ms for record in starts)
        if not starts[0].index < stops[0].index <= stops[-1].index < clock.index or first > clock.time_ms:
            yield run.finding("TIME-2", stops[-1], "init_start, init_stop and run_start are out of order")
        elif clock.time_ms - first > MAX_INITIALISATION_MS:
            minutes = (clock.time_ms - first) / 60_000
            yield run.finding("TIME-2", clock, f"run_start comes {minutes:.0f} minutes after init_start")


@_rule(_ANY_LOG)
def caches_were_cleared_before_each_segment(run: Run) -> Iterator[Finding]:
    records, after = run.log.all("cache_clear"), -1
    for record in records:
        if record.value is not True:
            yield run.finding("TIME-3", record, f"cache_clear is {quoted(record.value)}")
    indices = iter(record.index for record in records)
    for segment in run.timeline.segments:
        if next((index for index in indices if index > after), math.inf) > segment.start.index:
            yield run.finding(
                "TIME-3", segment.start, f"no cache_clear comes before this {segment.start.key}"
            )
            return
        after = segment.start.index


@_rule(_COMPLETE_LOG)
def closed_data_come_from_durable_storage(run: Run) -> Iterator[Finding]:
    if run.values["submission_division"] != "closed":
        return
    settings, records = _reference(run), run.log.all("dataset_storage")
    least = DENSE_VOXEL_BYTES * settings.edge**3 * settings.volumes
    if not records:
        yield run.finding("TIME-4", None, "there is no dataset_storage")
    for record in records:
        storage = record.value if isinstance(record.value, dict) else {}
        kind, allocated = storage.get("file_system"), storage.get("allocated_bytes", "")
        if not isinstance(kind, str) or not is_number(allocated):
            yield run.finding("TIME-4", record, "dataset_storage lacks file_system or allocated_bytes")
        elif kind.lower() in RAM_DISKS:
            yield run.finding("TIME-4", record, f"the data set was on a RAM disk ({kind})")
        elif allocated < _LEAST_ALLOCATED * least:
            yield run.finding(
                "TIME-4", record, f"only {allocated:,} of the data set's {least:,} bytes were on disk"
            )
    if run.epochs and run.values["bytes_read"] < least:
        message = f"{run.values['bytes_read']:,} bytes were read, and the data set has {least:,}"
        yield run.finding("TIME-4", "bytes_read", message)


@_rule(_COMPLETE_LOG)
def segments_keep_the_layout_and_the_code(run: Run) -> Iterator[Finding]:
    for record in filter(None, (segment.description for segment in run.timeline.segments)):
        for key in (*_SEGMENT_LAYOUT, "reference_digest"):
            if record.metadata.get(key) != run.values.get(key):
                found = quoted(record.metadata.get(key))
                yield run.finding(
                    "TIME-5", record, f"{key} is {found} here, not {quoted(run.values.get(key))}"
                )


@_rule(_COMPLETE_LOG)
def measured_work_fits_in_the_time(run: Run) -> Iterator[Finding]:
    if not run.timeline.stop or "rank_times" not in run.values:
        return
    parts = ("input_s", "compute_s", "communication_s")
    worked = max(sum(rank[part] for part in parts) for rank in run.values["rank_times"]["slowest"])
    # Segments are timed in whole milliseconds, and an accelerator has its own clock.
    if worked > 1.01 * run.timeline.seconds + 0.01 * len(run.timeline.segments):
        message = f"a rank worked for {worked:.3f} s in a run of {run.timeline.seconds:.3f} s"
        yield run.finding("TIME-1", "rank_times", message)


@_rule(_COMPLETE_LOG)
def every_sample_is_counted(run: Run) -> Iterator[Finding]:
    settings = _reference(run)
    training, validation = settings.training_volumes, settings.validation_volumes
    for key, expected in (("train_samples", training), ("eval_samples", validation)):
        if run.values[key] != expected:
            yield run.finding("RUN-2", key, f"{key} is {run.values[key]}, not {expected}")
    steps = math.ceil(training / run.values["global_batch_size"])
    for key, name, expected in (
        ("epoch_stop", "samples", training),
        ("epoch_stop", "steps", steps),
        ("eval_stop", "samples", validation),
    ):
        for record in run.log.all(key):
            if record.metadata.get(name) != expected:
                found = quoted(record.metadata.get(name))
                yield run.finding("RUN-2", record, f"{key} counts {found} {name}, not {expected}")
                break


@_rule(_COMPLETE_LOG)
def losses_are_logged(run: Run) -> Iterator[Finding]:
    def is_loss(value: Any) -> bool:
        return is_number(value) and value > 0

    if not run.timeline.trained:
        return
    count = min(
        rules.LOGGED_STEPS, math.ceil(_reference(run).training_volumes / run.values["global_batch_size"])
    )
    losses = run.first_losses.value if run.first_losses else None
    if not isinstance(losses, list) or len(losses) != count or not all(map(is_loss, losses)):
        yield run.finding(
            "RUN-3", run.first_losses, f"first_losses is not a list of {count} positive numbers"
        )
    for record in (*run.timeline.trained, *run.timeline.validated):
        if not is_number(loss := record.metadata.get("loss", "")) or loss < 0:
            yield run.finding("RUN-3", record, f"the loss of this {record.key} is {quoted(loss)}")
            break


@_rule(_ANY_LOG)
def dice_is_a_fraction(run: Run) -> Iterator[Finding]:
    for record in run.log.all("eval_accuracy"):
        if not is_number(record.value) or not 0 <= record.value <= 1:
            yield run.finding(
                "RUN-3", record, f"eval_accuracy is {quoted(record.value)}, not a number from 0 to 1"
            )


@_rule(_COMPLETE_LOG)
def run_stops_at_the_target(run: Run) -> Iterator[Finding]:
    stop, target = run.timeline.stop, _reference(run).target_dice
    if stop is None:
        return
    status = stop.metadata.get("status")
    hit = next(
        (one for one in run.timeline.validated if is_number(one.value) and target <= one.value <= 1), None
    )
    begun = run.timeline.last_epoch_start
    if status not in ("success", "aborted"):
        yield run.finding("RUN-4", stop, f"the status is {quoted(status)}, not success or aborted")
    elif hit is None and status == "success":
        yield run.finding(
            "RUN-4", stop, f"the status is success, but Dice {target} was not reached before it"
        )
    elif hit and (hit is not run.timeline.validated[-1] or (begun and begun.index > hit.index)):
        yield run.finding("RUN-4", hit, "the target was met here, and training went on")
    elif hit and status != "success":
        yield run.finding("RUN-4", stop, "the target was met, but the status is aborted")


@_rule(_COMPLETE_LOG)
def run_keeps_to_the_epoch_cap(run: Run) -> Iterator[Finding]:
    if 0 < run.values["epochs"] < run.epochs:
        message = f"this is epoch {run.values['epochs'] + 1}, past the cap"
        yield run.finding("RUN-5", run.timeline.validated[run.values["epochs"]], message)


@_rule(_COMPLETE_LOG)
def seed_is_the_issued_one(run: Run) -> Iterator[Finding]:
    values = run.values
    if values["seed"] != values["training_seed"]:
        yield run.finding(
            "SCORE-2", "seed", f"seed is {values['seed']}, but training_seed {values['training_seed']}"
        )
    issued = rules.issued_seed(values["problem"], values["run"])
    if values["submission_division"] == "closed" and values["seed"] != issued:
        yield run.finding(
            "SCORE-2", "seed", f"the seed of run {values['run']} is {issued}, not {values['seed']}"
        )


@_rule(_COMPLETE_LOG)
def division_is_kept(run: Run) -> Iterator[Finding]:
    division = run.values["submission_division"]
    for key, fixed in fixed_settings(run.problem, division).items():
        if run.values[key] != fixed:
            message = f"{key} is {quoted(run.values[key])}, and the {division} division fixes it at {fixed}"
            yield run.finding("DIV-1", key, message)


@_rule(_COMPLETE_LOG)
def layout_adds_up(run: Run) -> Iterator[Finding]:
    values = run.values
    ranks, nodes, shards = values["number_of_ranks"], values["number_of_nodes"], values["dc_num_shards"]
    replicas, spare = divmod(ranks, math.prod(shards))
    batch, accelerators = values["global_batch_size"], values["accelerators_per_node"]
    for key in ("device", "precision"):
        if values[key] == "auto":
            yield run.finding("DIV-3", key, f"{key} is auto, not what the ranks chose")
    if spare or ranks % nodes or max(shards) > _reference(run).bottleneck_edge:
        yield run.finding(
            "DIV-3", "dc_num_shards", f"{ranks} ranks on {nodes} nodes cannot form shards {shards}"
        )
    elif batch != replicas * values["local_batch_size"]:
        message = (
            f"{replicas} replicas with a local batch of {values['local_batch_size']} do not make {batch}"
        )
        yield run.finding("DIV-3", "global_batch_size", message)
    if batch > rules.MAX_GLOBAL_BATCH:
        yield run.finding("DIV-3", "global_batch_size", f"the global batch is over {rules.MAX_GLOBAL_BATCH}")
    if accelerators != (0 if values["device"] == "cpu" else ranks // nodes):
        message = f"{ranks // nodes} {values['device']} rank(s) a node do not use {accelerators} accelerators"
        yield run.finding("DIV-3", "accelerators_per_node", message)


@_rule(_COMPLETE_LOG)
def data_set_is_the_problems(run: Run) -> Iterator[Finding]:
    if run.values["dataset_digest"] != run.problem.dataset_digest:
        yield run.finding(
            "DATA-1", "dataset_digest", f"this is not the digest of {run.problem.name}'s data set"
        )


@_rule(_COMPLETE_LOG)
def code_is_released_or_declared(run: Run) -> Iterator[Finding]:
    if run.values["implementation"] != "reference":
        if "implementation_digest" not in run.values:
            yield run.finding("CODE-2", "implementation", "there is no implementation_digest")
    elif run.values.get("reference_digest") not in rules.table("releases"):
        yield run.finding("CODE-1", "reference_digest", "reference_digest is not that of any release")
