"""Steady state and warm starts on simgpu, judged by simgpu's own counts."""

import json
from pathlib import Path
from statistics import median

import pytest

MIB = 1 << 20
TRACES = Path(__file__).parent.parent / "fixtures" / "traces"
MANAGED = ("--engine", "managed")
WARM = "started warm, from the profile"


def model(program, steps, mib=768):
    return (program, "--size", f"{mib}MiB", "--steps", steps)


def each_step(sim, program, mib, options, steps=(5, 17), **settings):
    """The counts of a steady step, and the longer run.

    Each run ends with a varying part of the next step fetched, which the steps must outweigh.
    """
    short, long = (sim.run(*model(program, n, mib), options=options, **settings) for n in steps)
    keys = ("gpu_faults", "bytes_to_gpu")
    return {key: (long.stats[key] - short.stats[key]) / (steps[1] - steps[0]) for key in keys}, long


def play(sim, trace, steps, *options, memory):
    # A trace's memory is never touched, so this machine need not have as much.
    options = (*options, "--host-budget", "64G")
    result = sim.run(
        "play", TRACES / f"{trace}.trace.gz", "--steps", steps, options=options, memory=memory
    )
    return json.loads(result.stdout)["steps"]


def test_a_model_larger_than_the_card_moves_little_more_than_its_overflow(sim, engine):
    alone = sim.plain(*model("layers", 8), check=False)
    assert alone.returncode != 0
    assert "out of memory" in alone.stderr
    step, run = each_step(sim, "layers", 768, ("--engine", engine))
    assert run.stdout == sim.plain(*model("layers", 17), memory="2GiB").stdout
    assert run.summary["replay"]
    assert 256 * MIB <= step["bytes_to_gpu"] <= 1.5 * 256 * MIB


@pytest.mark.managed
@pytest.mark.parametrize(("program", "share"), [("layers", 0.02), ("chase", 0.1)])
@pytest.mark.parametrize(
    ("mib", "card", "seed"), [(768, 512, 0), (300, 256, 1), (500, 192, 2), (333, 222, 3)]
)
def test_replay_removes_the_faults_of_demand_paging(sim, program, share, mib, card, seed):
    settings = {"memory": f"{card}MiB", "env": {"SIMGPU_SEED": seed}}
    paged, _ = each_step(sim, program, mib, (*MANAGED, "--no-replay"), (1, 2), **settings)
    # Learning differs from run to run by a few hundred faults, which the steps must outweigh.
    steps = (8, 24) if program == "chase" else (5, 17)
    replayed, run = each_step(sim, program, mib, MANAGED, steps, **settings)
    assert run.stdout == sim.plain(*model(program, steps[1], mib), memory="2GiB").stdout
    assert paged["bytes_to_gpu"] >= 0.95 * mib * MIB
    assert replayed["gpu_faults"] <= share * paged["gpu_faults"]
    # Pieces that two of chase's parts share may cross twice, depending on when faults arrive.
    most = max(1.5 * (mib - card), mib - 0.7 * card) * (1.2 if program == "chase" else 1)
    assert replayed["bytes_to_gpu"] <= most * MIB


@pytest.mark.managed
def test_without_cupti_arguments_alone_drive_the_replay(sim):
    step, run = each_step(
        sim, "layers", 384, MANAGED, memory="256MiB", env={"SIMGPU_CUPTI_TAKEN": 1}
    )
    assert step["gpu_faults"] < 20
    assert run.summary["gpu_faults"] is None


@pytest.mark.managed
@pytest.mark.parametrize(("trace", "memory"), [("llama-train", "8GiB"), ("moe-decode", "4GiB")])
def test_faults_show_how_far_past_its_arguments_a_kernel_reads(sim, trace, memory):
    cold = play(sim, trace, 12, *MANAGED, "--record", "cold.profile", memory=memory)
    # A step in which one plan gives way to another may fault.
    assert median(step["gpu_faults"] for step in cold[4:]) < 0.02 * cold[0]["gpu_faults"]
    sim.cli("plan", "cold.profile", "--gpu-budget", memory, "-o", "compact")
    for profile in ("cold.profile", "compact"):
        warm = play(sim, trace, 3, *MANAGED, "--profile", profile, memory=memory)
        assert warm[-1]["gpu_faults"] < 0.02 * cold[0]["gpu_faults"]


@pytest.mark.managed
def test_a_warm_start_has_a_tenth_of_the_faults_on_any_card(sim):
    cold = sim.run(*model("layers", 4), options=(*MANAGED, "--record", "cold.profile"))
    for memory in ("512MiB", "400MiB"):
        options = (*MANAGED, "--profile", "cold.profile")
        warm = sim.run(*model("layers", 4), options=options, memory=memory)
        assert WARM in warm.summary["notes"]
        assert warm.stdout == cold.stdout
        assert warm.stats["gpu_faults"] <= cold.stats["gpu_faults"] / 10


@pytest.mark.managed
@pytest.mark.parametrize("trace", ["dit", "moe-decode"])
def test_a_real_model_is_warm_in_its_first_step_after_loading(sim, trace):
    cold = play(sim, trace, 6, *MANAGED, "--record", "cold.profile", memory="4300MiB")
    warm = play(sim, trace, 2, *MANAGED, "--profile", "cold.profile", memory="4300MiB")
    assert max(step["gpu_faults"] for step in warm) < cold[0]["gpu_faults"] / 10


@pytest.mark.managed
def test_a_warm_start_replays_faults_that_only_the_first_steps_had(sim):
    def faults_after_loading(*options):
        runs = [
            sim.run(*model("chase", n, 384), options=(*MANAGED, *options), memory="256MiB")
            for n in (0, 4)
        ]
        return runs[1].stats["gpu_faults"] - runs[0].stats["gpu_faults"]

    sim.run(
        *model("chase", 30, 384), options=(*MANAGED, "--record", "long.profile"), memory="256MiB"
    )
    sim.cli("plan", "long.profile", "--gpu-budget", "200MiB", "-o", "compact")
    cold = faults_after_loading()
    for profile in ("long.profile", "compact"):
        assert faults_after_loading("--profile", profile) <= cold / 10


def test_the_pinned_engine_starts_warm(sim):
    pinned = ("--engine", "pinned")
    cold = sim.run(*model("layers", 4, 384), options=(*pinned, "--record", "p"), memory="300MiB")
    warm = sim.run(*model("layers", 4, 384), options=(*pinned, "--profile", "p"), memory="256MiB")
    assert warm.stdout == cold.stdout
    assert WARM in warm.summary["notes"]
    assert warm.summary["cycles_replayed"] > cold.summary["cycles_replayed"]


@pytest.mark.parametrize(
    ("program", "mib", "reason"),
    [("chase", 384, "another program, layers"), ("layers", 500, "other allocations")],
)
def test_a_foreign_profile_is_named_and_set_aside(sim, engine, program, mib, reason):
    options = ("--engine", engine)
    sim.run(*model("layers", 3, 384), options=(*options, "--record", "other.profile"))
    run = sim.run(
        *model(program, 2, mib), options=(*options, "--profile", "other.profile"), memory="256MiB"
    )
    assert "other.profile" in run.stderr
    assert reason in run.stderr
    assert run.stdout == sim.plain(*model(program, 2, mib), memory="1GiB").stdout


def test_arguments_are_read_whichever_error_ends_a_kernels_parameters(sim, engine):
    env = {"SIMGPU_PARAM_END_ERROR": 400, "SIMGPU_CUPTI_TAKEN": 1}
    run = sim.run(*model("layers", 4, 192), options=("--engine", engine), memory="128MiB", env=env)
    assert run.stdout == sim.plain(*model("layers", 4, 192)).stdout
    assert "cannot read a kernel's arguments" not in run.stderr
    # Without faults, only arguments can say what to fetch.
    assert run.summary["bytes_to_gpu"] > 0
    assert run.summary["replay"]
    assert run.summary["streamed_bytes"] >= 32 * MIB
