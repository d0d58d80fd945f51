"""summary.json, as a pure function of five logs and their energies."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fractalbench import rules
from fractalbench.harness.config.settings import resolve
from fractalbench.harness.planning import estimates
from fractalbench.harness.results.run import Run
from fractalbench.harness.scoring import score
from fractalbench.harness.scoring.convergence import Point

FORMAT_VERSION = 1


def _slowest_rank(runs: Sequence[Run]) -> dict[str, Any] | None:
    """Each run names only its ten slowest ranks, so the others count as the median."""
    timed = [run.values["rank_times"] for run in runs if "rank_times" in run.values]
    excess: dict[tuple[int, str], float] = defaultdict(float)
    usual = 0.0
    for times in timed:
        median = times["quantiles"]["input_s"][2] + times["quantiles"]["compute_s"][2]
        usual += median
        for rank in times["slowest"]:
            excess[rank["rank"], rank["host"]] += rank["input_s"] + rank["compute_s"] - median
    if not usual > 1e-9:
        return None
    rank, host = max(excess, key=excess.__getitem__)
    return {"rank": rank, "host": host, "excess": excess[rank, host] / usual}


def _energy(times: Sequence[float], energies: Sequence[float | None]) -> float | None:
    """The mean of the runs whose times count."""
    kept = [energies[run] for run in sorted(range(len(times)), key=times.__getitem__)[1:-1]]
    return None if None in kept else statistics.fmean(filter(None, kept))


def _peak_memory(runs: Sequence[Run]) -> dict[str, int] | None:
    peaks = [run.values["peak_memory"] for run in runs if "peak_memory" in run.values]
    return (
        {key: max(peak[key] for peak in peaks) for key in ("host_bytes", "accelerator_bytes")}
        if peaks
        else None
    )


def _score(runs: Sequence[Run], point: Point | None, energies: Sequence[float | None]) -> dict[str, Any]:
    times = [run.timeline.seconds if run.succeeded else math.inf for run in runs]
    measured = score.trimmed_mean(times)
    epochs = score.trimmed_mean([run.epochs if run.succeeded else math.inf for run in runs])
    if measured is None or epochs is None:
        keys = ("epochs", "measured_time_s", "time_to_train_s", "fom", "fom_interval", "spread", "energy_j")
        return {"convergence": "not compared"} | dict.fromkeys(keys)

    verdict, factor = "not compared", 1.0
    if point and runs[0].values["submission_division"] == "closed":
        verdict = "too fast" if epochs < point.limit else "passed"
        if verdict == "passed" and runs[0].values["implementation"] != "reference":
            factor = max(1.0, point.mean / epochs)
    seconds, margin = measured * factor, score.half_width(times) * factor
    finished, energy = [time for time in times if math.isfinite(time)], _energy(times, energies)
    return {
        "convergence": verdict,
        "epochs": epochs,
        "measured_time_s": measured,
        "time_to_train_s": seconds,
        "fom": score.fom(seconds),
        "fom_interval": [
            score.fom(seconds + margin),
            score.fom(seconds - margin) if seconds > margin else None,
        ],
        "spread": (max(finished) - min(finished)) / measured,
        "energy_j": energy and energy * factor,
    }


def summarise(
    runs: Sequence[Run], point: Point | None, energies: Sequence[float | None], unfit: Sequence[str]
) -> dict[str, Any]:
    """`runs` are complete, ended, and in order. `energies` are their joules, `unfit` the storage rules
    that they break.
    """
    values = runs[0].values
    steps = [run.values["step_time_s"] for run in runs if run.values.get("step_time_s")]
    step_time = statistics.median(steps) if steps else None
    settings, batch = resolve(runs[0].problem, {}, ranks=1), values["global_batch_size"]
    return {
        "format_version": FORMAT_VERSION,
        "rules_version": rules.VERSION,
        "campaign": values["campaign"],
        "submitter": values["submission_org"],
        "system": values["submission_platform"],
        "problem": values["problem"],
        "division": values["submission_division"],
        "implementation": values["implementation"],
        "dataset_digest": values["dataset_digest"],
        "layout": {
            "nodes": values["number_of_nodes"],
            "ranks": values["number_of_ranks"],
            "replicas": values["number_of_ranks"] // math.prod(values["dc_num_shards"]),
            "shards": values["dc_num_shards"],
            "global_batch_size": values["global_batch_size"],
        },
        "study": values.get("study"),
        **_score(runs, point, energies),
        "step_time_s": step_time,
        "voxels_per_s": step_time and batch * settings.edge**3 / step_time,
        "flops_per_s": step_time and batch * estimates.flops(settings) / step_time,
        "peak_memory": _peak_memory(runs),
        "slowest_rank": _slowest_rank(runs),
        "unfit_to_submit": list(unfit),
        "runs": [
            {
                "seed": run.values["seed"],
                "status": "success" if run.succeeded else "failed",
                "epochs": run.epochs,
                "dice": run.dice,
                "time_to_train_s": run.timeline.seconds,
                "energy_j": energy,
                "segments": len(run.timeline.segments),
                "step_time_s": run.values.get("step_time_s"),
                "rank_times": run.values.get("rank_times"),
            }
            for run, energy in zip(runs, energies, strict=True)
        ],
    }
