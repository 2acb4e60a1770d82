"""The benchmark's arithmetic, which every published ratio rests on."""

import pytest

from bench import cases, metrics
from bench.runner import Outcome, Sample

GB = 10**9
LINK = 50 * GB
DENSE = {"unread_bytes": GB, "sparse_bytes": 0, "sparse_fraction": 1, "shared_bytes": 0}
DENSE |= {"passes": 1, "varying_bytes": 0}


def outcome(step_seconds, *, hashes=None, card=0, finite=True):
    """Steps of 100 launches each, in a cycle of two steps."""

    def stats(step):
        return {"launches": 100 * step, "cycle_launches": 200, "furthest_next_use_bytes": 30 * GB}

    events = [{"event": "started", "time": 0}, {"event": "loaded", "time": 2, "stats": stats(0)}]
    for step, seconds in enumerate(step_seconds, 1):
        events.append({"event": "step", "time": events[-1]["time"] + seconds, "stats": stats(step)})
    done = {"hashes": hashes or ["a"] * len(step_seconds), "finite": finite, "traffic": DENSE}
    events.append(
        {"event": "done", "peak_reserved_bytes": 18 * GB, "peak_live_bytes": 16 * GB, **done}
    )
    return Outcome(events=events, samples=[Sample(0, GB, 90 * GB), Sample(3, GB + card, 89 * GB)])


def summarize(seen, workload="decode", resident_seconds=0.02):
    plain = cases.Case(workload, cases.RESIDENT, cases.Mode.PLAIN, 8)
    resident_run = outcome([resident_seconds] * 8, card=19 * GB)
    resident = metrics.summarize(plain, resident_run, budget=None, resident=None, link_rate=LINK)
    case = cases.main_case(workload)
    return metrics.summarize(case, seen, budget=12 * GB, resident=resident, link_rate=LINK)


def test_a_link_bound_step():
    result = summarize(outcome([0.9, 0.5, 0.12, 0.12, 0.11, 0.12, 0.13], card=13 * GB))
    assert result["floor_ms"] == 100  # 18 GB, less 1 unread and 12 of budget, at 50 GB/s.
    assert result["floor_ratio"] == 1.2
    assert result["steps_until_steady"] == 2
    assert result["peak_card_bytes"] == 12 * GB  # The context took 1 GB in the resident run.
    assert result["identical"]


def test_a_compute_bound_step():
    assert summarize(outcome([0.5] * 6), resident_seconds=0.4)["floor_ratio"] == 1.25


def test_training_scales_the_cycles_bytes_to_a_step():
    assert summarize(outcome([0.5] * 6), "train")["floor_bytes"] == 15 * GB


def test_sparse_data_counts_only_where_it_is_read():
    traffic = DENSE | {"sparse_bytes": 4 * GB, "sparse_fraction": 0.25}
    assert metrics.bytes_to_cross(18 * GB, 12 * GB, traffic) == 2 * GB


def test_each_pass_fetches_what_every_step_needs():
    traffic = DENSE | {"passes": 2, "varying_bytes": 2 * GB}
    assert metrics.bytes_to_cross(18 * GB, 12 * GB, traffic) == 6 * GB


def test_pytorchs_cache_does_not_ease_the_bound_on_host_memory():
    seen = outcome([0.5] * 6)
    seen.all("step")[-1]["stats"]["peak_host_bytes"] = 7 * GB
    result = summarize(seen, "requests")
    assert (result["footprint"], result["live_overflow_bytes"]) == (16 * GB, 4 * GB)
    assert (result["peak_host_bytes"], result["host_bound_bytes"]) == (7 * GB, 6_200_000_000)


@pytest.mark.parametrize("fault", [{"hashes": ["a", "b"]}, {"finite": False}])
def test_a_wrong_output_is_not_identical(fault):
    assert not summarize(outcome([0.1, 0.1], **fault))["identical"]


def test_a_case_that_dies_keeps_its_steps_and_gets_no_ratio():
    seen = outcome([0.1, 0.2])
    seen.events.pop()
    result = summarize(seen)
    assert (result["steps_ms"], result["floor_ratio"]) == ([100, 200], None)
    assert result["error"]


def test_each_case_follows_the_one_it_needs():
    variant = cases.parse_variant("decode:long:steps=40:ratio=2:FOREFETCH_VERBOSE=1")
    assert (variant.oversubscription, variant.environment) == (2, {"FOREFETCH_VERBOSE": "1"})
    everything = {"peers": cases.PEERS, "extras": cases.EXTRAS, "starts": 5, "sweep": [2]}
    earlier = {}
    for case in cases.plan(list(cases.WORKLOADS), variants=[variant], **everything):
        if case.needs:
            assert (case.workload, case.needs) in earlier
            assert case.steps <= earlier[case.workload, cases.RESIDENT].steps
        earlier[case.workload, case.variant] = case
