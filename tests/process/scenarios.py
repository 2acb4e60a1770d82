"""Runs a program on a small card under forefetch, and compares it with a large card without."""

CARD = "48MiB"
LARGE_CARD = "16GiB"
MIB = 1 << 20
# So slow that it limits a step, even if a sanitizer or a busy machine slows the program's launches.
SLOW_LINK = {"SIMGPU_LINK_RATE": "2GB"}

_references = {}


def reference(sim, *command, env=None, check=True):
    """The result of a command that has all the memory it wants, and no forefetch."""
    env = {name: value for name, value in (env or {}).items() if name in _SHAPES_THE_PROGRAM}
    key = (command, tuple(env.items()))
    if key not in _references:
        _references[key] = sim.plain(*command, memory=LARGE_CARD, env=env, check=check)
    return _references[key]


def squeezed(sim, engine, *command, env=None, memory=CARD, check=True):
    env = {"FOREFETCH_ENGINE": engine, **(env or {})}
    result = sim.preload(*command, memory=memory, env=env, check=check)
    assert result.summary is not None, result.stderr
    assert result.summary["engine"] == engine
    return result


def same_as_large_card(sim, engine, *command, env=None, memory=CARD):
    result = squeezed(sim, engine, *command, env=env, memory=memory)
    assert result.stdout
    assert result.stdout == reference(sim, *command, env=env).stdout
    assert result.summary["allocations"] > 0
    assert result.stats["illegal_accesses"] == result.stats["invalidated_captures"] == 0
    return result


_SHAPES_THE_PROGRAM = {"SIMGPU_DEVICES", "PATTERN", "LAYERS", "LAYER_MIB", "STEPS"}
