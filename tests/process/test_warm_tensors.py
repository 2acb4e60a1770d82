"""Plans and warm starts for a model whose weights are carved from one allocation."""

import re
from pathlib import Path

import profile_bytes as p
import pytest
from measures import CAN_DISCARD, measures
from scenarios import MIB, same_as_large_card

FIXTURES = Path(__file__).parent.parent / "fixtures" / "profiles"


def run(sim, engine, **settings):
    env = CAN_DISCARD | {f"FOREFETCH_{name.upper()}": value for name, value in settings.items()}
    return same_as_large_card(sim, engine, "tensors", "whole-warm-up", memory="128MiB", env=env)


def assert_warm(result):
    assert "started warm, from the profile" in result.summary["notes"]
    assert not any("set aside" in note for note in result.summary["notes"])
    assert result.summary["tensors"] > 0
    assert result.summary["cycles_replayed"] > 0
    assert measures(result)["streamed"] > 0


@pytest.mark.parametrize("compact", [False, True])
def test_a_profile_with_tensors_starts_a_run_warm(sim, engine, compact):
    run(sim, engine, record="full")
    sim.cli("plan", "full", "--gpu-budget", "115MiB", "-o", "compact")
    assert_warm(run(sim, engine, profile="compact" if compact else "full"))


def test_a_version_1_profile_starts_a_run_with_tensors_warm(sim, engine):
    profile = FIXTURES / f"version1-warm-up-{engine}.profile"
    assert profile.read_bytes()[8] == 1
    assert_warm(run(sim, engine, profile=profile))


def test_the_worked_model_of_the_architecture_page(sim):
    events = [p.kernel_name(0, "layer"), p.allocation(0, 1 << 40, 36 * MIB)]
    events += [p.tensor(1, 0, 3 * MIB * i, 3 * MIB) for i in range(12)]
    for i in range(48):
        time = 10**6 * (i + 1)
        events += [p.launch(time, i, 0, [(0, 3 * MIB, 3 * MIB * (i % 12))])]
        events += [p.kernel_run(time, time + 10**6, i, 0)]
    path = p.write(sim.folder / "model", events, engine="pinned")
    shown = sim.cli("plan", path, "--gpu-budget", "30MiB", "--link", "pcie5", "--all").stdout
    rows = re.findall(r"(\d+) +(\d+) MiB +streamed", shown)
    starts = [range(int(offset), int(offset) + int(size) * MIB, 2 * MIB) for offset, size in rows]
    *most, last = sorted(start // (2 * MIB) for run in starts for start in run)
    page = (FIXTURES.parents[2] / "docs" / "architecture.md").read_text()
    assert f"Segments {', '.join(map(str, most))} and {last} stream" in page
