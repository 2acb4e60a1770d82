"""Turns what was seen of a process into a result: times, memory, and the ratio to the floor."""

import statistics
from itertools import pairwise

from bench.cases import NGL_SPLIT, PEERS, RESIDENT, WORKLOADS, Case, Mode
from bench.floors import Result, at_rate, bytes_to_cross, load_bound
from bench.runner import Outcome

_LEARNING_STEPS = 4
_STEPS_FOR_A_RATE = 5
_STEADY_TOLERANCE = 1.10
_HOST_PER_OVERFLOW = 1.3
_HOST_ALLOWANCE = 10**9
_COUNTERS = (
    "launches",
    "bytes_to_gpu",
    "bytes_to_host",
    "bytes_unpacked",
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
    "short_launches",
    "graph_launches",
    "graphs_cut",
    "graph_slices",
    "graphs_leased",
)
_LEVELS = ("device_bytes", "host_bytes", "packed_device_bytes")


def steady(values: list[float]) -> list[float]:
    """What follows the first four steps, or the later half of a short run."""
    return values[min(_LEARNING_STEPS, (len(values) + 1) // 2, len(values) - 1) :]


def _steady_steps(workload: str, values: list[float], first_tokens: list[int]) -> list[float]:
    if (only := WORKLOADS[workload].steady_step) is not None:
        return values[: only + 1][-1:]
    return steady([each for step, each in enumerate(values) if step not in first_tokens] or values)


def _timing(case: Case, outcome: Outcome) -> Result:
    if not outcome.all("step"):
        return {}
    boundaries = outcome.all("loaded") + outcome.all("step")
    times = [round((end["time"] - begin["time"]) * 1e3, 2) for begin, end in pairwise(boundaries)]
    first_tokens = [step for done in outcome.all("done") for step in done.get("first_tokens", [])]
    late = _steady_steps(case.workload, times, first_tokens)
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
    if first_tokens:
        result["first_tokens"] = first_tokens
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
    # Most peers are handed the whole model on the card, which they would not need in real use.
    since = outcome.all("loaded")[0]["time"] if case.mode is Mode.PEER else 0
    used = [each.card_bytes for each in outcome.samples if each.card_bytes and each.time > since]
    if used:
        result["process_card_bytes"] = max(used) - (idle.card_bytes or 0)
    return result


def _planned_bytes(result: Result) -> float:
    """The planner's count for furthest-next-use eviction, scaled to a step. 0 without a plan."""
    summary = result.get("summary", {})
    if not summary.get("cycle_launches"):
        return 0
    launches = statistics.median(steady(result["per_step"]["launches"]))
    return float(summary.get("furthest_next_use_bytes", 0) * launches / summary["cycle_launches"])


def _floor(result: Result, resident: Result, link_rate: float) -> Result:
    name, steps = result["workload"], len(result["steps_ms"])
    footprint = resident["footprint"]
    budget = result["gpu_budget"] or result.get("summary", {}).get("gpu_budget") or footprint
    traffic = resident.get("step_traffic") or [resident["traffic"]] * steps
    crossing = [bytes_to_cross(footprint, budget, each) for each in traffic[:steps]]
    source = "working set"
    if name == "train" and (planned := _planned_bytes(result)):
        crossing, source = [planned] * steps, "furthest next use"
    usual = statistics.median(_steady_steps(name, crossing, result.get("first_tokens", [])))
    if name == "train":
        crossing[0] = 0  # The first step makes the optimizer's state, so it need fetch none.
    basis = {
        "gpu_budget": budget,
        "footprint": footprint,
        "resident_ms": resident["step_ms"],
        "floor_bytes": round(usual),
        "floor_bytes_from": source,
        "resident_steps_ms": resident["best_steps_ms"][:steps],
        "step_floor_bytes": list(map(round, crossing)),
    }
    return at_rate(result | basis, link_rate)


def _best_of(result: Result, rehearsal: Result) -> Result:
    """The lesser of two resident runs' times. A cold file cache slows only the earlier run."""
    times, earlier = result["steps_ms"], rehearsal.get("steps_ms", [])
    return {
        "rehearsal_steps_ms": earlier,
        "best_steps_ms": [*map(min, times, earlier), *times[len(earlier) :]],
        "best_load_s": min(run["load_s"] for run in (result, rehearsal) if run),
    }


def _loading(case: Case, result: Result, resident: Result, pin_rate: float | None) -> Result:
    loading = {
        "resident_load_s": resident["best_load_s"],
        "total_s": round(result["load_s"] + result["job_ms"] / 1e3, 2),
    }
    if pin_rate and case.mode is Mode.PRELOAD and not WORKLOADS[case.workload].warms_up:
        overflow = result["footprint"] - result["gpu_budget"]
        loading["pin_bytes_per_second"] = pin_rate
        loading["load_bound_s"] = load_bound(resident["best_load_s"], overflow, pin_rate)
    return loading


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
        at_rate(row, rate) if "floor_bytes" in row and row["link_bytes_per_second"] < rate else row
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
    if WORKLOADS[result["workload"]].hoards and result["variant"] not in (RESIDENT, *PEERS):
        overflow = max(0, resident["peak_live_bytes"] - result["gpu_budget"])
        result["live_overflow_bytes"] = overflow
        result["host_bound_bytes"] = round(_HOST_PER_OVERFLOW * overflow) + _HOST_ALLOWANCE
    if "process_card_bytes" in result and "context_bytes" in resident:
        result["peak_card_bytes"] = result["process_card_bytes"] - resident["context_bytes"]


def is_correct(result: Result) -> bool:
    """llama.cpp's split computes some layers on the CPU, which rounds differently."""
    verdict = result.get("finite" if result["variant"] == NGL_SPLIT else "identical")
    return bool(verdict) and not result["error"]


def summarize(
    case: Case,
    outcome: Outcome,
    *,
    budget: int | None,
    resident: Result | None,
    link_rate: float,
    pin_rate: float | None = None,
    rehearsal: Outcome | None = None,
) -> Result:
    """A case that failed keeps the steps it finished, and has no ratios."""
    result: Result = {
        "workload": case.workload,
        "variant": case.variant,
        "oversubscription": case.oversubscription,
        "gpu_budget": budget,
        "floor_ratio": None,
        "job_ratio": None,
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
    result |= done.get("details", {})
    if case.variant == RESIDENT:
        workload = WORKLOADS[case.workload]
        needed = live if workload.hoards or workload.runtime else reserved
        result |= _best_of(result, _timing(case, rehearsal or Outcome()))
        result["traffic"] = done["traffic"]
        if done.get("step_traffic"):
            result["step_traffic"] = done["step_traffic"]
        result["footprint"] = needed + done["traffic"]["shared_bytes"]
        if "process_card_bytes" in result:
            result["context_bytes"] = result["process_card_bytes"] - reserved
    _against_resident(result, resident or result, link_rate)
    return result | _loading(case, result, resident or result, pin_rate)
