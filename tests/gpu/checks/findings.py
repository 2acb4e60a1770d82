"""Runs checks one after another in a process, with or without the preload, and prints a line each.

A line holds what the check returned or why it failed, and how far forefetch's counters rose.
"""

import gc
import json
import os
import sys
import traceback

import torch

import forefetch

PRELOADED = "libforefetch" in os.environ.get("LD_PRELOAD", "")
_COUNTERS = ("tensors", "bytes_discarded", "examined_launches", "bytes_to_host", "drains")


def counter(name):
    return forefetch.stats()[name] if PRELOADED else 0


def run(*checks):
    """Names on the command line choose among `checks`."""
    torch.cuda.init()
    for check in checks:
        if sys.argv[1:] and check.__name__ not in sys.argv[1:]:
            continue
        before = {name: counter(name) for name in _COUNTERS}
        finding = {"output": None, "error": None}
        try:
            finding["output"] = check()
        except Exception as error:  # noqa: BLE001 (any failure is a finding)
            traceback.print_exc()
            finding["error"] = repr(error)[:200]
        finding |= {name: counter(name) - count for name, count in before.items()}
        print(json.dumps({check.__name__: finding}), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
