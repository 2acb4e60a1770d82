"""simgpu shows bytes that were lost or unmapped too soon, and keeps graphs as long as CUDA does."""

import ctypes
from ctypes import byref, c_uint64

import pytest
import test_simgpu
from simgpu_client import KIB, MIB, Gpu

scenario = test_simgpu.scenario

POISON, INVALID_VALUE, ILLEGAL_ADDRESS, NOT_SUPPORTED = 0xDB, 1, 700, 801


def test_a_discard_spoils_whole_pages_and_their_room_costs_nothing(scenario):
    def child():
        gpu = Gpu()
        stream, address = gpu.stream(), gpu.out("cuMemAllocManaged", 12 * MIB, 1)
        gpu("cuMemsetD8Async", address, 7, 8 * MIB, stream)
        start, size = c_uint64(address + 2 * MIB - 8), c_uint64(4 * MIB + 16)
        gpu("cuMemDiscardBatchAsync", byref(start), byref(size), 1, 0, stream)
        gpu("cuMemsetD8Async", address + 8 * MIB, 8, 4 * MIB, stream)
        gpu("cuCtxSynchronize")
        counts = [gpu.count(name) for name in ("discarded_bytes", "bytes_to_host")]
        edges = (2 * MIB - 1, 2 * MIB, 3 * MIB + 5, 6 * MIB - 1, 6 * MIB)
        found = [ctypes.string_at(address + offset, 1)[0] for offset in edges]
        gpu("cuMemsetD8_v2", address + 2 * MIB, 9, 1)
        return counts, found, gpu.byte(address + 2 * MIB), gpu.count("migrated_to_gpu")

    assert scenario(child) == [[4 * MIB, 0], [7, POISON, POISON, POISON, 7], 9, 0]


@pytest.mark.parametrize(("late", "expected"), [(0, [7, 0]), (1, [POISON, 0])])
def test_a_discard_in_another_stream_runs_early_or_late(scenario, late, expected):
    def child():
        gpu = Gpu()
        first, second, address = gpu.stream(), gpu.stream(), gpu.managed(64 * KIB)
        assert gpu.count("managed_host_bytes") == 64 * KIB
        start, size = c_uint64(address), c_uint64(64 * KIB)
        gpu("cuMemDiscardBatchAsync", byref(start), byref(size), 1, 0, first)
        gpu("cuMemsetD8Async", address, 7, 8, second)
        gpu("cuStreamSynchronize", second)
        gpu("cuCtxSynchronize")
        return ctypes.string_at(address, 1)[0], gpu.count("managed_host_bytes")

    assert scenario(child, late_discards=late) == expected


@pytest.mark.parametrize(
    ("settings", "offered", "results"),
    [
        ({"driver_version": 13000}, True, [0, INVALID_VALUE, INVALID_VALUE]),
        ({"driver_version": 13000, "discard": 0}, False, [NOT_SUPPORTED] * 3),
    ],
)
def test_a_discard_needs_managed_memory_a_stream_and_a_new_driver(
    scenario, settings, offered, results
):
    def child():
        gpu, function = Gpu(), c_uint64()
        gpu("cuGetProcAddress_v2", b"cuMemDiscardBatchAsync", byref(function), 13000, 0, 0)
        managed, plain, size = gpu.managed(MIB), gpu.out("cuMemAlloc_v2", MIB), c_uint64(MIB)
        return function.value != 0, [
            gpu.status("cuMemDiscardBatchAsync", byref(c_uint64(start)), byref(size), 1, 0, stream)
            for start, stream in [(managed, gpu.stream()), (plain, gpu.stream()), (managed, 0)]
        ]

    assert scenario(child, **settings) == [offered, results]


@pytest.mark.parametrize("work", ["kernel", "memset"])
@pytest.mark.parametrize(
    ("waits", "maps_again", "expected"),
    [(True, True, 0), (False, False, ILLEGAL_ADDRESS), (False, True, ILLEGAL_ADDRESS)],
)
def test_new_memory_is_poison_and_may_not_be_unmapped_under_queued_work(
    scenario, work, waits, maps_again, expected
):
    def child():
        gpu = Gpu()
        pinned_on_device_0 = (ctypes.c_int * 8)(1, 0, 1, 0)
        read_write_for_device_0 = (ctypes.c_int * 3)(1, 0, 3)
        handle = gpu.out("cuMemCreate", 4 * MIB, pinned_on_device_0, 0)
        address = gpu.out("cuMemAddressReserve", 4 * MIB, 0, 0, 0)

        def map_it():
            gpu("cuMemMap", address, 4 * MIB, 0, handle, 0)
            gpu("cuMemSetAccess", address, 4 * MIB, read_write_for_device_0, 1)

        map_it()
        fresh = [gpu.byte(address + offset) for offset in (0, 4 * MIB - 1)]
        if work == "kernel":
            gpu.launch(address, 16)
        else:
            gpu("cuMemsetD8Async", address, 1, 16, 0)
        if waits:
            gpu("cuCtxSynchronize")
        gpu("cuMemUnmap", address, 4 * MIB)
        if maps_again:
            map_it()
            gpu.launch(address, 16)
        return fresh, gpu.status("cuCtxSynchronize")

    assert scenario(child) == [[POISON, POISON], expected]


def test_a_clone_and_its_executable_outlive_the_captured_graph(scenario):
    def child():
        gpu = Gpu()
        stream, address = gpu.stream(), gpu.out("cuMemAlloc_v2", 8)
        status, number, early, graph = (c_uint64() for _ in range(4))
        gpu("cuStreamBeginCapture_v2", stream, 0)
        gpu("cuMemsetD8Async", address, 5, 8, stream)
        gpu("cuStreamGetCaptureInfo_v2", stream, byref(status), byref(number), byref(early), 0, 0)
        gpu("cuStreamEndCapture", stream, byref(graph))
        clone = gpu.out("cuGraphClone", graph)
        gpu("cuGraphDestroy", graph)
        executable = gpu.out("cuGraphInstantiate_v2", clone, 0, 0, 0)
        gpu("cuGraphDestroy", clone)
        gpu("cuGraphLaunch", executable, stream)
        gpu("cuGraphExecDestroy", executable)
        gpu("cuCtxSynchronize")
        return status.value, number.value, early.value == graph.value, gpu.byte(address)

    assert scenario(child) == [1, 1, True, 5]
