"""The ratios to the floor that forefetch is to stay within."""

from collections.abc import Iterator, Sequence
from typing import Any

from bench.cases import OVERSUBSCRIPTION, PEERS, RESIDENT, TIGHT, WORKLOADS

ANY_STEP = "worst step"

_ANY_STEP_LIMIT = 2.2
_FIRST_TOKEN_LIMIT = 1.5
_TIGHT_DECODE_LIMIT = 1.2
_JOB_LIMITS = {"image": 1.25, "chat": 1.25, "moe": 1.3}
# How many steps count together, and their limit.
_OPENINGS = {"prefill": (4, 1.25), "denoise": (4, 1.25), "pipeline": (4, 1.25), "train": (10, 1.8)}


def _ratio(result: dict[str, Any], steps: Sequence[int]) -> float:
    times, floors = result["steps_ms"], result["step_floors_ms"]
    return float(sum(times[step] for step in steps) / sum(floors[step] for step in steps))


def _at_usual_budget(result: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    name, steps = result["workload"], len(result["steps_ms"])
    if limit := WORKLOADS[name].target:
        yield "steady step", result["floor_ratio"], limit
    if name in _OPENINGS:
        count, limit = _OPENINGS[name]
        if steps >= count:
            yield f"first {count} steps", _ratio(result, range(count)), limit
    if name in _JOB_LIMITS and steps >= WORKLOADS[name].steps:
        yield "whole job", result["job_ratio"], _JOB_LIMITS[name]
    if firsts := result.get("first_tokens"):
        worst = max(_ratio(result, [step]) for step in firsts)
        yield "worst first token", worst, _FIRST_TOKEN_LIMIT


def measure(result: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Each target that applies to a result, by its title. A run too short for one omits it."""
    if result["variant"] in (RESIDENT, *PEERS):
        return {}
    found: list[tuple[str, float, float]] = []
    if result["oversubscription"] in (OVERSUBSCRIPTION, None):
        found += _at_usual_budget(result)
    elif (result["workload"], result["oversubscription"]) == ("decode", TIGHT):
        found.append(("steady step", result["floor_ratio"], _TIGHT_DECODE_LIMIT))
        found.append(("whole job", result["job_ratio"], _TIGHT_DECODE_LIMIT))
    found.append((ANY_STEP, result["worst_step_ratio"], _ANY_STEP_LIMIT))
    return {title: {"measured": round(ratio, 3), "limit": limit} for title, ratio, limit in found}
