"""One driver or CUPTI call fails in a short oversubscribed program.

Every call site fails once, half way through its calls. A site is a function and the whole chain of
library code that leads to it. TEST_FAILURE_STRIDE=N fails every Nth call of each site instead; 1
tries them all, and needs pytest's `--timeout 0`.
"""

import os
import re
import zlib

import pytest
from scenarios import SLOW_LINK, reference

COMMAND = ("lifetimes", "tolerant")
PACKING = ("packing", "tolerant")
STRIDE = int(os.environ.get("TEST_FAILURE_STRIDE", "0"))
SHARDS = 8
LIVE = ("allocations", "handles", "mappings", "reservations", "events", "streams")
# The runtime cannot start without these, and forefetch cannot choose an engine.
START = re.compile(r"cu(Init|DriverGetVersion|DeviceGet|DeviceGetAttribute|DeviceTotalMem)\b")
# What these fail to release, or to find at the reset, is lost.
RELEASE = re.compile(r"cu(MemUnmap|MemRelease|MemAddressFree|DevicePrimaryCtx\w+)\b")


def run(sim, engine, failure="", command=COMMAND, **env):
    env = {"FOREFETCH_ENGINE": engine, "SIMGPU_FAIL_CALL": failure, **env}
    memory = "120MiB" if command == PACKING else "32MiB"
    return sim.preload(*command, memory=memory, env=env, check=False)


def complaint(sim, result, name, command=COMMAND):
    if result.returncode != 0:
        refused = result.returncode == 1 and "CUDA error" in result.stderr and not result.stdout
        return None if refused and START.match(name) else f"{result.returncode}: {result.stderr}"
    if result.stdout != reference(sim, *command).stdout:
        return "wrong result"
    leaks = {kind: count for kind in LIVE if (count := result.stats[f"live_{kind}"])}
    return f"leaked {leaks}" if leaks and not RELEASE.match(name) else None


def fail_each_site(sim, engine, command, sites, shard, env):
    ours = [site for site in sites if zlib.crc32(site.encode()) % SHARDS == shard]
    if sim.sanitizer == "thread" and not STRIDE:  # A run takes seconds there.
        ours = sorted(ours, key=sites.get)[-2:]
    complaints = {}
    injected = 0
    for site in ours:
        calls = sites[site]
        for index in range(1, calls + 1, STRIDE) if STRIDE else [(calls + 1) // 2]:
            result = run(sim, engine, f"{site}:{index}", command, **env)
            injected += result.stats["injected_failures"] if result.stats else 0
            if problem := complaint(sim, result, site, command):
                complaints[f"{site}:{index}"] = problem
    assert not complaints, "\n".join(f"{call} {problem}" for call, problem in complaints.items())
    assert injected > 0


@pytest.mark.sanitize
@pytest.mark.parametrize("shard", range(SHARDS))
def test_one_call_fails(sim, engine, shard):
    recording = {"FOREFETCH_RECORD": "a.profile"}
    healthy = run(sim, engine, SIMGPU_SITES=1, **recording)
    assert healthy.summary["prefetches"] > 0
    sites = healthy.stats["sites"]
    assert any(site.startswith("cupti") for site in sites)
    fail_each_site(sim, engine, COMMAND, sites, shard, recording)


@pytest.mark.parametrize("shard", [pytest.param(0, marks=pytest.mark.sanitize), *range(1, SHARDS)])
def test_one_call_fails_while_weights_are_packed(sim, shard):
    healthy = run(sim, "pinned", "", PACKING, SIMGPU_SITES=1, **SLOW_LINK)
    assert healthy.summary["bytes_packed"] > healthy.summary["peak_packed_bytes"] > 0
    fail_each_site(sim, "pinned", PACKING, healthy.stats["sites"], shard, SLOW_LINK)


@pytest.mark.parametrize(
    "name",
    [
        "cuEventCreate",
        "cuEventQuery",
        "cuEventRecord",
        "cuKernelGetParamInfo",
        "cuStreamCreateWithPriority",
    ],
)
def test_a_function_that_only_forefetch_needs_keeps_failing(sim, engine, name):
    result = run(sim, engine, f"{name}:2+")
    assert complaint(sim, result, name) is None
    assert result.stats["injected_failures"] > 0


@pytest.mark.parametrize(
    "name",
    [
        "cuGraphGetNodes",
        "cuGraphNodeGetType",
        "cuGraphNodeGetDependencies",
        "cuGraphKernelNodeGetParams",
        "cuGraphKernelNodeGetAttribute",
        "cuKernelGetParamInfo",
        "cuEventCreate",
    ],
)
def test_a_graph_runs_though_a_function_for_following_it_keeps_failing(sim, engine, name):
    command = ("graphs", "captured")
    result = run(sim, engine, f"{name}:2+", command)
    assert (result.returncode, result.stdout) == (0, reference(sim, *command).stdout), result.stderr
    assert result.stats["injected_failures"] > 0
    assert result.summary["graphs_leased"] == (name != "cuEventCreate")


@pytest.mark.parametrize("fraction", [0.1, 0.4, 0.6, 0.8])
def test_the_driver_dies(sim, engine, fraction):
    first = int(run(sim, engine).stats["driver_calls"] * fraction)
    result = run(sim, engine, f"{first}+")
    assert result.returncode == 1
    assert "CUDA error" in result.stderr
    assert result.stdout in ("", reference(sim, *COMMAND).stdout)
