"""The least time that a step and a job can take, and a result's ratios to it."""

from typing import Any

from bench import targets

Result = dict[str, Any]

_LOAD_ALLOWANCE = 1.10


def bytes_to_cross(footprint: int, budget: int, traffic: dict[str, Any]) -> float:
    """Bytes a step must fetch when unread data is left off the card first, then sparse data."""
    held = traffic.get("held_bytes") or footprint
    overflow = max(0, held - traffic["unread_bytes"] - traffic["varying_bytes"] - budget)
    sparse = min(overflow, traffic["sparse_bytes"])
    return float(traffic["passes"] * (overflow - sparse + sparse * traffic["sparse_fraction"]))


def load_bound(resident_seconds: float, overflow: int, pin_rate: float) -> float:
    return round((resident_seconds + max(0, overflow) / pin_rate) * _LOAD_ALLOWANCE, 2)


def _whole_job(result: Result, link_rate: float) -> Result:
    times = result["steps_ms"]
    bases = zip(result["resident_steps_ms"], result["step_floor_bytes"], strict=True)
    floors = [max(ms, crossing / link_rate * 1e3) for ms, crossing in bases]
    ratios = [ms / floor for ms, floor in zip(times, floors, strict=True)]
    return {
        "step_floors_ms": [round(floor, 2) for floor in floors],
        "job_ms": round(sum(times), 2),
        "job_floor_ms": round(sum(floors), 2),
        "job_ratio": round(sum(times) / sum(floors), 3),
        "worst_step": ratios.index(max(ratios)),
        "worst_step_ratio": round(max(ratios), 3),
    }


def at_rate(result: Result, link_rate: float) -> Result:
    """The result with every figure that depends on the link's rate."""
    floor_ms = max(result["resident_ms"], result["floor_bytes"] / link_rate * 1e3)
    result = result | {
        "link_bytes_per_second": link_rate,
        "floor_ms": round(floor_ms, 2),
        "floor_ratio": round(result["step_ms"] / floor_ms, 3),
    }
    if "step_floor_bytes" in result:
        result |= _whole_job(result, link_rate)
        result["targets"] = targets.measure(result)
    return result
