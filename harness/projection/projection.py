"""From a system file and rates to estimated times, with every assumption that they rest on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from fractalbench import rules
from fractalbench.harness.config.division import convergence_settings
from fractalbench.harness.config.faults import Fault, refusal
from fractalbench.harness.config.system import System
from fractalbench.harness.planning import estimates, remedies
from fractalbench.harness.planning.forecast import Forecast, LinkRate, MachineRates, RankSpeed, forecast
from fractalbench.harness.planning.hardware import Hardware, declared_acceleration
from fractalbench.harness.projection.sources import GivenRates, MeasuredSpeed, Sources
from fractalbench.harness.scoring import score
from fractalbench.harness.scoring.convergence import point_for
from fractalbench.harness.terminal.text import metric, size
from fractalbench.harness.terminal.times import time_in_words
from fractalbench.reference.runtime.errors import InputError

FORMAT_VERSION = 1
_TFLOPS_HINT = "--tflops, the TFLOP/s that one rank sustains in a step"


@dataclass(frozen=True)
class ProjectionRequest:
    sources: Sources
    flags: GivenRates
    """These win over the doctor's."""
    tflops: float | None = None
    epochs: float | None = None

    @property
    def rates(self) -> GivenRates:
        given = {key: rate for key, rate in asdict(self.flags).items() if rate is not None}
        return replace(self.sources.rates, **given)


@dataclass(frozen=True)
class ExpectedEpochs:
    count: float
    origin: str


@dataclass(frozen=True)
class Bottleneck:
    resource: str
    gain: float
    """The share of an epoch that would be saved if it were twice as good."""


@dataclass(frozen=True)
class Projection:
    """Of one size. All that needs the epochs is None without them."""

    system: System
    times: Forecast
    bottleneck: Bottleneck
    epochs: ExpectedEpochs | None
    start_up_s: float

    @property
    def time_to_train_s(self) -> float | None:
        return self.epochs.count * self.times.epoch_s if self.epochs else None

    @property
    def fom(self) -> float | None:
        """A throughput measurement has none."""
        return score.fom(self.time_to_train_s) if self.time_to_train_s and not self.system.instances else None

    @property
    def models_per_hour(self) -> float | None:
        instances = self.system.instances
        return 3600 * instances / self.time_to_train_s if self.time_to_train_s and instances else None

    @property
    def runs_in_turn(self) -> int:
        return 1 if self.system.instances else rules.RUNS

    @property
    def wall_time_s(self) -> float | None:
        return self.time_to_train_s and self.runs_in_turn * (self.start_up_s + self.time_to_train_s)

    @property
    def node_hours(self) -> float | None:
        return self.wall_time_s and self.system.nodes * self.wall_time_s / 3600

    def as_json(self) -> dict[str, Any]:
        system = self.system
        return {
            "nodes": system.nodes,
            "ranks_per_node": system.ranks_per_node,
            "instances": system.instances,
            "dc_num_shards": list(system.layout.shards),
            "replicas": system.layout.replicas,
            "global_batch_size": system.global_batch,
            "step_time_s": self.times.step.total_s,
            "step_parts_s": asdict(self.times.step),
            "validation_time_s": self.times.validation_s,
            "epoch_time_s": self.times.epoch_s,
            "epochs": self.epochs.count if self.epochs else None,
            "epochs_from": self.epochs.origin if self.epochs else None,
            "time_to_train_s": self.time_to_train_s,
            "fom": self.fom,
            "models_per_hour": self.models_per_hour,
            "wall_time_s": self.wall_time_s,
            "node_hours": self.node_hours,
            "bound_by": self.bottleneck.resource,
        }


def _hardware(system: System, measured: MeasuredSpeed | None) -> Hardware:
    """A file that leaves its device open is taken to have the accelerators that were measured."""
    hardware = Hardware.of(system)
    if declared_acceleration(system) is None and measured and measured.device != "cpu":
        return replace(hardware, accelerated=True)
    return hardware


def _speed(system: System, accelerated: bool, request: ProjectionRequest) -> RankSpeed:
    if request.tflops:
        return RankSpeed(request.tflops * 1e12, request.tflops * 1e12)
    measured = request.sources.speed
    if measured is None:
        raise InputError(
            f"a rank's speed is missing. Give --from with a result or a trial, or {_TFLOPS_HINT}."
        )
    if accelerated == (measured.device == "cpu"):
        kinds = ("a CPU", "accelerators") if accelerated else ("an accelerator", "CPUs")
        raise InputError(
            f"{measured.path} was measured on {kinds[0]}, and this system computes on {kinds[1]}. "
            f"Give {_TFLOPS_HINT}, or correct system.device."
        )
    precision = system.settings.precision
    if precision == "auto":
        precision = "bf16" if accelerated else "fp32"
    if precision != measured.precision and {precision, measured.precision} != {"bf16", "fp16"}:
        raise InputError(
            f"{measured.path} was measured in {measured.precision}, and this system computes in {precision}. "
            f"Give {_TFLOPS_HINT}, or correct run.precision."
        )
    return measured.speed


def _exchange_overhead_s(hardware: Hardware, rates: GivenRates) -> float:
    """What the doctor found on CPU ranks says nothing of accelerators."""
    return 0.0 if hardware.accelerated else rates.exchange_overhead_s or 0.0


def _machine_rates(system: System, hardware: Hardware, request: ProjectionRequest) -> MachineRates:
    given = request.rates
    needed = {
        "--network, a node's bandwidth such as 25GB/s": given.network_bytes_per_s,
        "--latency, such as 5us": given.latency_s,
    }
    if hardware.nodes > 1 and (missing := [name for name, rate in needed.items() if rate is None]):
        raise InputError(
            f"the time on {hardware.nodes} nodes depends on their network. Give {', and '.join(missing)}, "
            "or --from with the JSON of a doctor's run on several nodes."
        )
    return MachineRates(
        speed=_speed(system, hardware.accelerated, request),
        network=LinkRate(given.network_bytes_per_s or math.inf, given.latency_s or 0.0),
        intra_node=LinkRate(given.intra_node_bytes_per_s or math.inf, given.intra_node_latency_s or 0.0),
        storage_bytes_per_s=(given.storage_bytes_per_s or math.inf) / (system.instances or 1),
        exchange_overhead_s=_exchange_overhead_s(hardware, given),
    )


def _twice_as_good(rates: MachineRates) -> dict[str, MachineRates]:
    speed = RankSpeed(2 * rates.speed.training_flops_per_s, 2 * rates.speed.validation_flops_per_s)
    network = rates.network
    intra_node = LinkRate(2 * rates.intra_node.bytes_per_s, rates.intra_node.latency_s / 2)
    return {
        "compute": replace(rates, speed=speed),
        "network bandwidth": replace(rates, network=replace(network, bytes_per_s=2 * network.bytes_per_s)),
        "network latency": replace(rates, network=replace(network, latency_s=network.latency_s / 2)),
        "links inside a node": replace(rates, intra_node=intra_node),
        "the host's cost of an exchange": replace(rates, exchange_overhead_s=rates.exchange_overhead_s / 2),
        "storage": replace(rates, storage_bytes_per_s=2 * rates.storage_bytes_per_s),
    }


def _epochs(system: System, request: ProjectionRequest) -> ExpectedEpochs | None:
    if request.epochs:
        return ExpectedEpochs(request.epochs, "--epochs")
    closed = convergence_settings(system.problem)
    trains_as_closed = all(getattr(system.settings, key) == value for key, value in closed.items())
    if trains_as_closed and (point := point_for(system.problem.name, system.global_batch)):
        return ExpectedEpochs(point.mean, "the reference's convergence point")

    results = [one for one in request.sources.campaigns if one.problem == system.problem.name]
    if not results:
        return None
    nearest = min(results, key=lambda one: abs(math.log(one.global_batch / system.global_batch)))
    origin = str(nearest.path)
    if nearest.global_batch != system.global_batch:
        origin += (
            f", whose global batch is {nearest.global_batch}; "
            f"one of {system.global_batch} may need far more or fewer"
        )
    elif nearest.division == "open" or not trains_as_closed:
        origin += ", which may have trained with other settings"
    return ExpectedEpochs(nearest.epochs, origin)


def _start_up_s(sources: Sources) -> float:
    return sources.campaigns[0].start_up_s if sources.campaigns else 0.0


def project(system: System, request: ProjectionRequest) -> Projection:
    hardware = _hardware(system, request.sources.speed)
    rates = _machine_rates(system, hardware, request)
    if not hardware.holds(system.settings):
        need = hardware.memory(system.settings)
        message = (
            f"a rank needs about {size(need.accelerator or need.host)}, and the declared memory "
            f"is too small. {remedies.for_system(system)}"
        )
        raise refusal([Fault(system.place("dc_num_shards", "local_batch_size"), message)])

    def times_at(these: MachineRates) -> Forecast:
        return forecast(system.settings, hardware.nodes, hardware.ranks_per_node, hardware.accelerated, these)

    times = times_at(rates)
    gains = {
        name: 1 - times_at(better).epoch_s / times.epoch_s for name, better in _twice_as_good(rates).items()
    }
    resource = max(gains, key=gains.__getitem__)
    bottleneck = Bottleneck(resource, gains[resource])
    return Projection(system, times, bottleneck, _epochs(system, request), _start_up_s(request.sources))


def _compute_assumptions(request: ProjectionRequest) -> Iterator[str]:
    measured = request.sources.speed
    if request.tflops:
        yield f"Each rank sustains {request.tflops:g} TFLOP/s over whole steps. That is not a device's peak."
    elif measured:
        speed = metric(measured.speed.training_flops_per_s, "FLOP/s")
        yield (
            f"Each rank sustains {speed} on a block of any size, as one did on {measured.problem} in "
            f"{measured.path} ({measured.processor or measured.device}, {measured.precision})."
        )
        if measured.holds_communication:
            yield "That speed includes the measured run's communication, which its log does not tell apart."


def _link_in_words(bytes_per_s: float | None, latency_s: float | None) -> str:
    bandwidth = f"{metric(bytes_per_s, 'B/s')} each way" if bytes_per_s else "any amount"
    return f"{bandwidth}, with {f'a latency of {time_in_words(latency_s)}' if latency_s else 'no latency'}"


def _rate_assumptions(trainings: Sequence[System], rates: GivenRates) -> Iterator[str]:
    if any(training.nodes > 1 for training in trainings):
        link = _link_in_words(rates.network_bytes_per_s, rates.latency_s)
        yield f"A node's ranks together send {link}, and the network is never congested."
    if any(training.ranks_per_node > 1 for training in trainings):
        if rates.intra_node_bytes_per_s or rates.intra_node_latency_s:
            link = _link_in_words(rates.intra_node_bytes_per_s, rates.intra_node_latency_s)
            yield f"Inside a node, each rank sends {link}."
        else:
            yield "Links inside a node cost nothing, since --intra-node is not given."
    if rates.storage_bytes_per_s:
        yield f"Every epoch reads all its data at {metric(rates.storage_bytes_per_s, 'B/s')}, with no cache."
    else:
        yield "Reading costs nothing, since --storage is not given."


def _host_assumptions(trainings: Sequence[System], request: ProjectionRequest) -> Iterator[str]:
    hardware = _hardware(trainings[0], request.sources.speed)
    if any(training.layout.is_sharded for training in trainings):
        if overhead_s := _exchange_overhead_s(hardware, request.rates):
            yield f"Each exchange between shards costs a rank {time_in_words(overhead_s)} beyond its latency."
        elif hardware.accelerated:
            yield "An exchange between shards costs the host nothing."
        else:
            yield (
                "An exchange between shards costs the host nothing. That flatters small blocks on CPUs, "
                "so give --from with the doctor's JSON, which has that cost."
            )
    reads_ahead = estimates.loader_workers(trainings[0].settings, hardware.accelerated) > 0
    if request.rates.storage_bytes_per_s and not reads_ahead:
        yield "No thread reads ahead, so each step waits for its input. See run.dataloader_num_workers."


def assumptions(projections: Sequence[Projection], request: ProjectionRequest) -> list[str]:
    trainings = [projection.system.instance(0) for projection in projections]
    found = [*_compute_assumptions(request), *_rate_assumptions(trainings, request.rates)]
    found += _host_assumptions(trainings, request)
    if any(training.ranks > 1 for training in trainings):
        found.append("The ranks communicate as the reference does, and none is slower than the others.")
    for projection in projections:
        if projection.epochs:
            found.append(f"A run takes {projection.epochs.count:.4g} epochs, by {projection.epochs.origin}.")
    if any(projection.epochs for projection in projections):
        start_up_s = projections[0].start_up_s
        start_up = (
            f"{time_in_words(start_up_s)} of start-up a run, as measured" if start_up_s else "no start-up"
        )
        found.append(f"The wall time holds {start_up}, and no data generation or staging.")
    return list(dict.fromkeys([*found, *request.sources.remarks]))


def as_json(projections: Sequence[Projection], request: ProjectionRequest) -> dict[str, Any]:
    """The largest size's figures also stand at the top."""
    return {
        "format_version": FORMAT_VERSION,
        "kind": "projection",
        "estimate": True,
        "problem": projections[-1].system.problem.name,
        **projections[-1].as_json(),
        "sizes": [projection.as_json() for projection in projections],
        "assumptions": assumptions(projections, request),
    }
