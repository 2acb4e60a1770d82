"""The benchmark's arithmetic, which every published ratio rests on."""

import pytest

from bench import cases, floors, metrics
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
    assert floors.bytes_to_cross(18 * GB, 12 * GB, traffic) == 2 * GB


def test_each_pass_fetches_what_every_step_needs():
    traffic = DENSE | {"passes": 2, "varying_bytes": 2 * GB}
    assert floors.bytes_to_cross(18 * GB, 12 * GB, traffic) == 6 * GB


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


def job(workload, resident_seconds, seconds, *, rehearsed=None, ratio=1.5, **done):
    """A resident run and one with a budget of 12 GB, which report `done` as well."""
    plain, seen = outcome(resident_seconds), outcome(seconds)
    for each in (plain, seen):
        each.all("done")[0].update(done)
    rates = {"link_rate": LINK, "pin_rate": 3 * GB}
    case = cases.Case(workload, cases.RESIDENT, cases.Mode.PLAIN, len(resident_seconds))
    rehearsal = rehearsed and outcome(rehearsed)
    resident = metrics.summarize(
        case, plain, budget=None, resident=None, rehearsal=rehearsal, **rates
    )
    case = cases.parse_variant(f"{workload}:tested:ratio={ratio}")
    return metrics.summarize(case, seen, budget=12 * GB, resident=resident, **rates)


def measured(result):
    return {title: each["measured"] for title, each in result["targets"].items()}


def test_a_jobs_floor_is_the_sum_of_its_steps_floors():
    result = job("prefill", [0.5] + [0.02] * 5, [0.6, 0.2, 0.1, 0.1, 0.1, 0.1])
    assert result["step_floors_ms"] == [500] + [100] * 5
    assert (result["floor_ratio"], result["job_ratio"]) == (1, 1.2)
    assert measured(result) == {"steady step": 1, "first 4 steps": 1.25, "worst step": 2}
    assert result["worst_step"] == 1


@pytest.mark.parametrize(("earlier", "later"), [(1.7, 0.5), (0.5, 1.7)])
def test_a_cold_first_step_does_not_ease_the_floor(earlier, later):
    result = job("prefill", [later, 0.2, 0.3], [1, 0.2, 0.3], rehearsed=[earlier, 0.4])
    assert result["step_floors_ms"] == [500, 200, 300]


def test_steps_have_their_own_bytes_and_first_tokens_their_own_target():
    traffic = [DENSE | {"held_bytes": held * GB} for held in (14, 14, 15, 15, 15, 15)]
    seconds = [0.02, 0.02, 0.06, 0.04, 0.05, 0.04]
    result = job("chat", [0.01] * 6, seconds, step_traffic=traffic, first_tokens=[0, 2, 4])
    assert result["step_floors_ms"] == [20, 20, 40, 40, 40, 40]
    assert result["floor_ratio"] == 1
    assert measured(result) == {"worst first token": 1.5, "worst step": 1.5}  # No whole job.


def test_the_steady_image_is_the_second():
    result = job("image", [1, 0.4, 0.6], [1, 0.5, 1.5])
    assert (result["floor_ratio"], measured(result)["whole job"]) == (1.25, 1.5)


def test_a_tight_budget_has_its_own_target():
    limits = job("decode", [0.1] * 6, [0.1] * 6, ratio=1.1)["targets"]
    assert [each["limit"] for each in limits.values()] == [1.2, 1.2, 2.2]
    assert list(job("decode", [0.1] * 6, [0.1] * 6, ratio=3)["targets"]) == ["worst step"]


def test_the_first_step_of_training_fetches_no_state():
    assert job("train", [0.02] * 3, [0.5] * 3)["step_floors_ms"] == [20, 300, 300]


@pytest.mark.parametrize("missing", ["cycle_launches", "furthest_next_use_bytes"])
def test_training_without_a_plan_counts_its_working_set(missing):
    seen = outcome([0.5] * 6)
    seen.all("step")[-1]["stats"][missing] = 0
    result = summarize(seen, "train")
    assert (result["floor_bytes"], result["floor_bytes_from"]) == (5 * GB, "working set")


def test_loading_may_take_the_time_to_pin_the_overflow():
    result = job("prefill", [0.1], [0.5])
    assert result["load_bound_s"] == 4.4  # 2 s, and 6 GB at 3 GB/s, plus a tenth.
    assert result["total_s"] == 2.5


def test_a_faster_link_tightens_every_ratio():
    slow = job("prefill", [0.02] * 10, [0.1] * 10)
    slow["per_step"]["bytes_to_gpu"] = [10 * GB] * 10
    (fast,) = metrics.with_best_link([slow])
    assert (slow["job_ratio"], fast["job_ratio"], fast["step_floors_ms"]) == (1, 2, [50] * 10)
    assert set(measured(fast).values()) == {2}


def test_every_headline_has_each_start():
    planned = cases.plan(
        list(cases.WORKLOADS), peers=[], extras=[], starts=5, sweep=[1.1, 2], variants=[]
    )
    last = {(case.workload, case.oversubscription) for case in planned if case.start == 4}
    assert last == {(name, 1.5) for name in cases.HEADLINES} | {("decode", 1.1)}
    assert len({(case.workload, case.variant) for case in planned}) == len(planned)
