"""Small overheads, from a plain process and one under test that take turns at their steps.

Neighbouring steps see the same machine, however its speed drifts. What sets a process apart for its
whole life, such as its memory layout, is averaged by repeating with fresh pairs.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from bench.cases import TIGHT, Case, Mode
from bench.floors import Result
from bench.runner import Outcome

STARTS = 5
WARM_UP_STEPS = 4
_STUDENTS_T = 2.776  # For a 95% interval of the mean of STARTS values.

# A pair brings its own plain process.
_alone = partial(Case, needs=None)

# Each takes about a minute in all.
CASES = {
    "preload": _alone("fits", "paired-preload", Mode.PRELOAD, steps=90),
    "stopped": _alone("fits", "paired-stopped", Mode.PRELOAD, steps=90, record_briefly=True),
    "cupti": _alone("fits", "paired-cupti", Mode.PLAIN, steps=90, cupti_briefly=True),
    "stopped-prefill": _alone(
        "prefill", "paired-stopped", Mode.PRELOAD, steps=12, record_briefly=True
    ),
    "noise": _alone("fits", "paired-noise", Mode.PLAIN, steps=90),
    "allocator": _alone("train", "paired-allocator", Mode.ALLOCATOR, steps=36),
    "captured": _alone("captured-fits", "paired-preload", Mode.PRELOAD, steps=90),
    # Its budget follows from the resident run's footprint.
    "tight": Case("decode", "paired-tight", Mode.PRELOAD, steps=48, oversubscription=TIGHT),
}


@dataclass(frozen=True)
class Pair:
    """One start. The plain process takes the first turn."""

    plain: Outcome
    tested: Outcome

    @property
    def error(self) -> str | None:
        errors = [
            f"{side} process: {outcome.error or 'ended early'}"
            for side, outcome in (("plain", self.plain), ("tested", self.tested))
            if outcome.error or not outcome.all("done")
        ]
        return "; ".join(errors) or None


def median_ratio(plain_ms: Sequence[float], tested_ms: Sequence[float]) -> float:
    """Compares each tested step with the plain ones before and after it, so that drift cancels."""
    neighbours = zip(tested_ms, plain_ms, plain_ms[1:], strict=False)
    return statistics.median(own / other for own, *others in neighbours for other in others)


def interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of the starts' ratios, between the ends of its 95% interval."""
    assert len(ratios) == STARTS
    logs = [math.log(ratio) for ratio in ratios]
    mean, margin = statistics.fmean(logs), _STUDENTS_T * statistics.stdev(logs) / math.sqrt(STARTS)
    return math.exp(mean - margin), math.exp(mean), math.exp(mean + margin)


def summarize(case: Case, pairs: Sequence[Pair]) -> Result:
    """A comparison in which any process failed has no ratio."""
    error = next((pair.error for pair in pairs if pair.error), None)
    result: Result = {
        "workload": case.workload,
        "variant": case.variant,
        "floor_ratio": None,
        "job_ratio": None,
        "error": error,
    }
    if error:
        return result
    ends = [(pair.plain.all("done")[0], pair.tested.all("done")[0]) for pair in pairs]
    plain_ms, tested_ms = ([end[side]["turns_ms"] for end in ends] for side in (0, 1))
    ratios = list(map(median_ratio, plain_ms, tested_ms))
    low, ratio, high = interval(ratios)
    # A median cannot see a cost that falls on only a few steps.
    total = round(sum(map(sum, tested_ms)) / sum(map(sum, plain_ms)), 4)
    return result | {
        "floor_ratio": round(ratio, 4),
        "interval": [round(low, 4), round(high, 4)],
        "start_ratios": [round(each, 4) for each in ratios],
        "total_ratio": total,
        "job_ratio": total,
        "identical": all(own["finite"] and own["hashes"] == plain["hashes"] for plain, own in ends),
        "plain_turns_ms": plain_ms,
        "tested_turns_ms": tested_ms,
    }
