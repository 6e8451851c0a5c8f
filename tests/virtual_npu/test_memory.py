import ctypes
import gc
import os
import re
from pathlib import Path

import pytest
import torch
import torch_npu

from npu_ops import compat

GIB = 1 << 30


@pytest.fixture(autouse=True)
def _empty_cards():
    gc.collect()
    assert torch.npu.memory_allocated(0) == torch.npu.memory_allocated(1) == 0


def resident_bytes():
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def test_statistics_follow_each_card():
    torch.npu.reset_peak_memory_stats(1)
    tensor = torch.zeros(1000, device="npu:1")
    views = [tensor[1:], tensor.add_(1)]
    assert (torch.npu.memory_allocated(0), torch.npu.memory_allocated("npu:1")) == (0, 4096)
    assert torch.npu.mem_get_info(1) == (64 * GIB - 4096, 64 * GIB)
    result = tensor + tensor
    assert torch.npu.memory_reserved(1) == torch.accelerator.memory_allocated(1) == 8192
    torch.cat([tensor, tensor], out=result.resize_(0))
    assert torch.npu.memory_allocated(1) == 4096 + 8192
    del tensor, views, result
    assert torch.npu.memory_allocated(1) == 0
    assert torch.npu.memory_stats(1)["allocated_bytes.all.peak"] >= 4096 + 8192
    torch.npu.reset_peak_memory_stats(1)
    assert torch.npu.max_memory_allocated(1) == 0


def test_a_cache_as_large_as_the_card_costs_only_what_is_written():
    before = resident_bytes()
    cache = torch.zeros(60 * GIB // 2048, 1024, dtype=torch.bfloat16, device="npu")
    cache[-1] = 2
    assert cache[[0, -2, -1]].sum(1).tolist() == [0, 0, 2048]
    assert cache.zero_()[-1].sum() == 0
    assert resident_bytes() - before < GIB // 4
    with pytest.raises(torch.OutOfMemoryError, match=r"5\.00 GiB \(NPU 0; 64\.00 GiB total"):
        torch.empty(5 * GIB, dtype=torch.int8, device="npu")
    torch.empty(5 * GIB, dtype=torch.int8, device="npu:1")
    with compat.install("A5", device=True):
        torch.empty(5 * GIB, dtype=torch.int8, device="npu")


def test_zeroing_part_of_a_large_tensor_leaves_the_rest():
    tensor = torch.ones(2, 10 << 20, device="npu")
    tensor[0].zero_()
    assert tensor[:, -1].tolist() == [0, 1]


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: x + x,
        lambda x: x.clone(),
        lambda x: x.resize_(1 << 20),
        lambda x: x.untyped_storage().resize_(1 << 22),
        lambda x: torch.add(x, x, out=x.new_empty(0)),
    ],
)
def test_every_way_to_allocate_can_run_out(allocate):
    torch.npu.set_per_process_memory_fraction(2**-16)  # one MiB
    try:
        assert torch.npu.get_per_process_memory_fraction() == 2**-16
        tensor = torch.ones(200_000, device="npu")
        with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
            allocate(tensor)
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)
    assert tensor.flatten()[:200_000].sum() == 200_000


def test_pinned_memory():
    pinned = [torch.ones(4).pin_memory(), torch.empty(4, pin_memory=True)]
    assert all(each.is_pinned() and each.is_cpu for each in pinned)
    assert torch.from_numpy(pinned[0].numpy()[1:]).is_pinned()
    assert not torch.ones(4).is_pinned()
    assert pinned[0].to("npu", non_blocking=True).to("cpu", non_blocking=True).tolist() == [1] * 4


def test_only_some_factories_refuse_to_pin_a_cards_memory():
    options = {"device": "npu:1", "pin_memory": True}
    made = torch.zeros(2, **options), torch.ones(2, **options), torch.arange(2, **options)
    assert [(x.device.index, x.tolist()) for x in made] == [(1, [0, 0]), (1, [1, 1]), (1, [0, 1])]
    with pytest.raises(RuntimeError, match="Only dense CPU tensors can be pinned"):
        torch.empty(2, **options)


def test_a_format_is_a_tag_on_the_storage():
    plain = torch.arange(6.0).view(2, 3).npu()
    tiled = torch_npu.npu_format_cast(plain, torch_npu.Format.FRACTAL_NZ)
    assert [torch_npu.get_npu_format(x) for x in (plain, tiled, tiled.t(), tiled + 1)] == [
        2,
        29,
        29,
        2,
    ]
    assert torch.equal(plain, tiled)
    assert torch_npu.npu_format_cast(tiled, 29, torch.half) is tiled
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast_(tiled, 2)) == 2
    made = torch_npu.empty_with_format([2, 16], dtype=torch.half, device="npu:1", acl_format=29)
    assert (torch_npu.get_npu_format(made), made.dtype, made.device.index) == (29, torch.half, 1)
    with pytest.raises(RuntimeError, match="acl_format: expected a number in"):
        torch_npu.npu_format_cast(plain, 99)


class HeapInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def heap_bytes():
    libc = ctypes.CDLL(None)
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        count = libc["__sanitizer_get_current_allocated_bytes"]
        count.restype = ctypes.c_size_t
        return count()
    libc.mallinfo2.restype = HeapInfo
    sizes = libc.mallinfo2().sizes
    return sizes[4] + sizes[7]  # mapped, and in use


def test_nothing_leaks_over_100_000_ops():
    def some_ops():
        x = torch.rand(4, 8, device="npu")
        y = torch.cat([x, x.t().t() + 1]).mul_(2)
        torch.add(y, y, out=x.new_empty(0))
        y[torch.tensor([1])] = 0
        y.sort(0).indices.to("npu:1").cpu().pin_memory()
        torch_npu.npu_format_cast(y, 29).sum().item()
        x.resize_(64).zero_()
        torch.npu.current_stream().record_event().synchronize()
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            (y.add_(1) * 2).relu().neg().abs()
        graph.replay()
        with pytest.raises(RuntimeError):
            x + y

    with compat.trace() as trace:
        some_ops()
    for rounds in (100, 100_000 // trace.launches.total() + 1):
        gc.collect()
        before = heap_bytes()
        for _ in range(rounds):
            some_ops()
        gc.collect()
    assert heap_bytes() - before < rounds * 16  # less than the smallest block in each round
    assert torch.npu.memory_allocated(0) == torch.npu.memory_allocated(1) == 0
