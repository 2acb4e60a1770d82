"""Turns what was seen of a process into a result: times, memory, and the ratio to the floor."""

import statistics
from itertools import pairwise
from typing import Any

from bench.cases import RESIDENT, WORKLOADS, Case, Mode
from bench.runner import Outcome

Result = dict[str, Any]

_LEARNING_STEPS = 4
_STEPS_FOR_A_RATE = 5
_STEADY_TOLERANCE = 1.10
_HOST_PER_OVERFLOW = 1.3
_HOST_ALLOWANCE = 10**9
_COUNTERS = (
    "launches",
    "bytes_to_gpu",
    "bytes_to_host",
    "bytes_found_clean",
    "prefetches",
    "misses",
    "drains",
    "escapes",
    "resyncs",
    "stall_ns",
    "plans",
    "allocations",
    "tensors",
    "bytes_discarded",
    "examined_launches",
)
_LEVELS = ("device_bytes", "host_bytes")


def steady(values: list[float]) -> list[float]:
    """What follows the first four steps, or the later half of a short run."""
    return values[min(_LEARNING_STEPS, (len(values) + 1) // 2, len(values) - 1) :]


def bytes_to_cross(footprint: int, budget: int, traffic: dict[str, Any]) -> float:
    """Bytes a step must fetch when unread data is left off the card first, then sparse data."""
    overflow = max(0, footprint - traffic["unread_bytes"] - traffic["varying_bytes"] - budget)
    sparse = min(overflow, traffic["sparse_bytes"])
    return float(traffic["passes"] * (overflow - sparse + sparse * traffic["sparse_fraction"]))


def _timing(case: Case, outcome: Outcome) -> Result:
    if not outcome.all("step"):
        return {}
    boundaries = outcome.all("loaded") + outcome.all("step")
    times = [round((end["time"] - begin["time"]) * 1e3, 2) for begin, end in pairwise(boundaries)]
    late = steady(times)
    # A step of `fits` is all host work, which a busy machine slows by far more than its target.
    quiet = case.workload == "fits" and len(late) > 1
    step_ms = round(
        statistics.quantiles(late, n=20, method="inclusive")[0]
        if quiet
        else statistics.median(late),
        2,
    )
    result: Result = {
        "load_s": round(boundaries[0]["time"] - outcome.all("started")[0]["time"], 2),
        "steps_ms": times,
        "step_ms": step_ms,
        "mean_step_ms": round(statistics.fmean(late), 2),
        "step_spread": round(max(late) / min(late), 3),
        "steps_until_steady": next(
            index for index, ms in enumerate(times) if ms <= step_ms * _STEADY_TOLERANCE
        ),
    }
    stats = [boundary["stats"] or {} for boundary in boundaries]
    if stats[-1]:
        result["summary"] = stats[-1]
        result["per_step"] = {
            name: [after.get(name, 0) - before.get(name, 0) for before, after in pairwise(stats)]
            for name in _COUNTERS
        }
        result["after_step"] = {name: [each.get(name, 0) for each in stats[1:]] for name in _LEVELS}
    return result


def _memory(case: Case, outcome: Outcome) -> Result:
    if not outcome.samples:
        return {}
    idle = outcome.samples[0]
    least_available = min(sample.host_available_bytes for sample in outcome.samples)
    result: Result = {"process_host_bytes": idle.host_available_bytes - least_available}
    # A peer is handed the whole model on the card, which it would not need in real use.
    since = outcome.all("loaded")[0]["time"] if case.mode is Mode.PEER else 0
    used = [each.card_bytes for each in outcome.samples if each.card_bytes and each.time > since]
    if used:
        result["process_card_bytes"] = max(used) - (idle.card_bytes or 0)
    return result


def _floor(result: Result, resident: Result, link_rate: float) -> Result:
    summary = result.get("summary", {})
    budget = result["gpu_budget"] or summary.get("gpu_budget") or resident["footprint"]
    crossing = bytes_to_cross(resident["footprint"], budget, resident["traffic"])
    source = "working set"
    if result["workload"] == "train" and summary.get("cycle_launches"):
        launches = statistics.median(steady(result["per_step"]["launches"]))
        crossing = summary["furthest_next_use_bytes"] * launches / summary["cycle_launches"]
        source = "furthest next use"
    basis = {
        "gpu_budget": budget,
        "footprint": resident["footprint"],
        "resident_ms": resident["step_ms"],
        "floor_bytes": round(crossing),
        "floor_bytes_from": source,
    }
    return _at_rate(result | basis, link_rate)


def _at_rate(result: Result, link_rate: float) -> Result:
    floor_ms = max(result["resident_ms"], result["floor_bytes"] / link_rate * 1e3)
    return result | {
        "link_bytes_per_second": link_rate,
        "floor_ms": round(floor_ms, 2),
        "floor_ratio": round(result["step_ms"] / floor_ms, 3),
    }


def _streamed_rate(result: Result) -> float:
    if result["error"] or "per_step" not in result:
        return 0
    steps = zip(result["per_step"]["bytes_to_gpu"], result["steps_ms"], strict=True)
    rates = steady([moved / ms * 1e3 for moved, ms in steps])
    return statistics.median(rates) if len(rates) >= _STEPS_FOR_A_RATE else 0


def with_best_link(results: list[Result]) -> list[Result]:
    """No floor rests on a slower link than some case has shown: a probe can only read low."""
    rate = max(map(_streamed_rate, results), default=0)
    return [
        _at_rate(row, rate) if "floor_bytes" in row and row["link_bytes_per_second"] < rate else row
        for row in results
    ]


def _against_resident(result: Result, resident: Result, link_rate: float) -> None:
    result |= _floor(result, resident, link_rate)
    hashes = result["hashes"]
    result["identical"] = result["finite"] and hashes == resident["hashes"][: len(hashes)]
    result["peak_host_bytes"] = max(
        result["process_host_bytes"] - resident["process_host_bytes"],
        result.get("summary", {}).get("peak_host_bytes", 0),
    )
    if WORKLOADS[result["workload"]].hoards and result["variant"] != RESIDENT:
        overflow = max(0, resident["peak_live_bytes"] - result["gpu_budget"])
        result["live_overflow_bytes"] = overflow
        result["host_bound_bytes"] = round(_HOST_PER_OVERFLOW * overflow) + _HOST_ALLOWANCE
    if "process_card_bytes" in result and "context_bytes" in resident:
        result["peak_card_bytes"] = result["process_card_bytes"] - resident["context_bytes"]


def summarize(
    case: Case, outcome: Outcome, *, budget: int | None, resident: Result | None, link_rate: float
) -> Result:
    """A case that failed keeps the steps it finished, and has no `floor_ratio`."""
    result: Result = {
        "workload": case.workload,
        "variant": case.variant,
        "oversubscription": case.oversubscription,
        "gpu_budget": budget,
        "floor_ratio": None,
        "error": outcome.error,
        **_timing(case, outcome),
    }
    if not outcome.all("done"):
        result["error"] = outcome.error or "ended early"
        return result
    done = outcome.all("done")[0]
    result |= _memory(case, outcome) | {"hashes": done["hashes"], "finite": done["finite"]}
    reserved, live = done["peak_reserved_bytes"], done["peak_live_bytes"]
    result |= {"peak_reserved_bytes": reserved, "peak_live_bytes": live}
    if case.variant == RESIDENT:
        needed = live if WORKLOADS[case.workload].hoards else reserved
        result["traffic"] = done["traffic"]
        result["footprint"] = needed + done["traffic"]["shared_bytes"]
        if "process_card_bytes" in result:
            result["context_bytes"] = result["process_card_bytes"] - reserved
    _against_resident(result, resident or result, link_rate)
    return result
